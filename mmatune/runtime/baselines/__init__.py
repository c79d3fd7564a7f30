"""Other libraries' kernels, which ours are timed against."""
