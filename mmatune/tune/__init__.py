"""Runs searches: the loop, its evaluators, the finals, and resuming."""
