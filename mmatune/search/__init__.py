"""The space of configs, the cost model, and the Optuna study whose sampler explores one with the other."""
