"""Wires the stages together. The command line calls only this, and the report."""

__all__: list[str] = []
