"""One module for each `rankpool` command, imported only when the command runs."""
