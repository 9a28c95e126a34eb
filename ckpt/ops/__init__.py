"""One module for each operation. Each returns a result and prints nothing."""
