"""Global, shared, local and constant memory, and the addresses that lead to them."""
