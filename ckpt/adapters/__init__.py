"""What an adapter is, and where each of its tensors belongs in a base."""
