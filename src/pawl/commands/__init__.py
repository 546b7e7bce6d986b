"""The commands, as functions. Only this package knows all the others."""
