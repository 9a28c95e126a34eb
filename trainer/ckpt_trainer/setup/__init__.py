"""Everything before the first step: the run folder, the model and the data."""
