"""Using a finished run: its scores, predictions and export."""
