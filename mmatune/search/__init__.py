"""The space of configs, the cost model, and the study that explores one with the other."""
