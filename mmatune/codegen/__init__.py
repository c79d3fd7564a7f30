"""From a plan to PTX."""

from mmatune.codegen.kernel import generate

__all__ = ["generate"]
