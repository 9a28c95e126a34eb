"""The settings of a run, and the files that they come from."""
