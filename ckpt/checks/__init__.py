"""Small functions from a checkpoint to findings. They neither print nor write."""
