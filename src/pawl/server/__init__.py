"""The HTTP face of the built-in engine."""
