"""Checkpoints in, a checked plan out. Only here are adapters applied to a base."""
