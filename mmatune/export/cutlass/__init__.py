"""A winner as a CUTLASS kernel: through the sm90 builders for wgmma, and the 2.x device GEMM for mma."""

from mmatune.export.cutlass.draft import PINS
from mmatune.export.cutlass.files import cutlass_files, file_names
from mmatune.export.cutlass.nearest import expressible, pins

__all__ = ["PINS", "cutlass_files", "expressible", "file_names", "pins"]
