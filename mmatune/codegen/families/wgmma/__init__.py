"""The wgmma kernel."""

from mmatune.codegen.families.wgmma.kernel import WgmmaKernel

KERNEL = WgmmaKernel
