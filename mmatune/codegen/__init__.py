"""From a plan to PTX, and from PTX to a cubin."""

from mmatune.codegen.kernel import generate

__all__ = ["generate"]
