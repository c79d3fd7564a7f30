"""Runs and times kernels on a GPU."""

__all__: list[str] = []
