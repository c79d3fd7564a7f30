"""The SQLite database of searches and trials."""

from mmatune.store.database import Store

__all__ = ["Store"]
