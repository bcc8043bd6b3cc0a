"""The run folder: configuring, writing, resuming and using a run."""
