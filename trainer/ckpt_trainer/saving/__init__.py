"""Writing checkpoints and metrics."""
