"""Working with transformers' Trainer: a callback for it, and taking its runs over."""
