"""Runs searches: the loop, its evaluators and events, the finals, and resuming."""
