"""Typed settings, and reading them from YAML and the command line."""
