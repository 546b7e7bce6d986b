"""Projects for `pawl init`. Each is a package of files to copy, whose `data()` generates its rows."""
