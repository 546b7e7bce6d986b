"""One module for each command, and the parts that they share. Only this package knows all the others."""
