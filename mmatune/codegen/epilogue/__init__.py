"""From accumulators to the output in global memory."""
