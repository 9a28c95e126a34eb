"""Starting the ranks, and keeping them in agreement."""
