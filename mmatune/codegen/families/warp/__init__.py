"""The mma and wmma kernel."""

from mmatune.codegen.families.warp.kernel import WarpKernel

KERNEL = WarpKernel
