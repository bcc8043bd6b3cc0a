"""The `rankpool` commands: parsing and printing, over the Python functions."""
