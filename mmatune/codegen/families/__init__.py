"""Each instruction family's main loop, and its choice of the other parts."""
