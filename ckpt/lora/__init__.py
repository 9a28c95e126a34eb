"""What an adapter is, and what it does to each tensor of a base."""
