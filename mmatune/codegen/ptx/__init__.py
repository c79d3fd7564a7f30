"""PTX itself: the builder, instructions that take some spelling, and ptxas with its cache."""
