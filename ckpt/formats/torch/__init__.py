"""What `torch.save` writes, read as data."""
