"""Searches side by side. A worker is a process that runs one at a time, and the coordinator assigns them."""
