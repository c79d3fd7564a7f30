"""ptxas and nvdisasm, and the cache of cubins."""
