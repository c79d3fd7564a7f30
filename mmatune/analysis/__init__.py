"""Questions about stored searches and single kernels: why a winner won, comparisons, errors."""
