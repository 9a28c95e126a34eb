"""From files of samples to batches of tokens, in an order that a resume can seek in."""
