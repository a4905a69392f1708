"""One function per command. The command line and Python programs call the same functions."""
