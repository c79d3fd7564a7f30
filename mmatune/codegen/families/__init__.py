"""Each family's main loop, and as `KERNEL` its subclass of the skeleton, which chooses the other parts."""
