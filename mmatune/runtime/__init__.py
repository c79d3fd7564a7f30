"""Runs and times kernels on a GPU."""
