"""The space of configs, the cost model, and the proposer that explores one with the other."""
