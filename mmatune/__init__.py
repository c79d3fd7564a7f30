"""A superoptimiser and autotuner for NVIDIA tensor-core matrix multiplies."""

__version__ = "0.1.0"

__all__ = ["__version__"]
