"""The entry that copies inputs into buffers which the kernel can read."""
