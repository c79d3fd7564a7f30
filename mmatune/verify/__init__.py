"""Checks on a kernel: legality, ptxas's verdict, arithmetic and results."""
