"""A winner as a CUTLASS kernel: through the sm90 builders for wgmma, and the 2.x device GEMM for mma."""
