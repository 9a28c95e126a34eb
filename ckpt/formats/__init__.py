"""Bytes to lazy tensors. Nothing here imports torch or runs code from a file."""
