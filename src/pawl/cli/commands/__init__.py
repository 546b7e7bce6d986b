"""A module for each command. It imports its job only when it runs, so that `pawl --help` does not wait for torch."""
