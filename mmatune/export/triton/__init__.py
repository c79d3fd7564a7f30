"""A winner as Triton configs, and the configs that Triton can express."""
