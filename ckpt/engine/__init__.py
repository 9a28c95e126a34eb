"""Plans, and the executor that streams them to disk."""
