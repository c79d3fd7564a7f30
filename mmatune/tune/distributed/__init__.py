"""Searches side by side. A hand is a process that runs one at a time; the foreman deals them out."""

__all__: list[str] = []
