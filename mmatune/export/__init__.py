"""Writing a kernel out for other programs."""

from mmatune.export.bundle import write_bundle

__all__ = ["write_bundle"]
