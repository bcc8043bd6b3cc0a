"""One file for each built-in data set."""
