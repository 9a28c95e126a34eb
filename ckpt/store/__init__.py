"""Checkpoints as folders: finding them, describing them and writing them safely."""
