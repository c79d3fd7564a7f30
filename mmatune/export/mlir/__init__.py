"""A winner for MLIR."""
