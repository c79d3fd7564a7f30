"""PTX itself: the builder, and the instructions that take some spelling."""
