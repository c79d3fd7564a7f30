"""wgmma: Hopper's asynchronous instruction, which a warpgroup issues on operands in shared memory."""

from collections.abc import Iterator

from mmatune.isa.families.family import FP8, HALVES, INT8, TF32, Family, Mma, rows

WARPGROUP_WARPS = 4
WARPGROUP = 128  # threads
WGMMA_M = 64
WGMMA_K_BYTES = 32


def _instructions(arch: str) -> Iterator[Mma]:
    if arch != "sm_90a":
        return
    widths = range(8, 257, 8)
    for k, types in ((16, HALVES), (8, TF32), (32, FP8)):
        yield from rows("wgmma", [(WGMMA_M, n, k) for n in widths], types)
    yield from rows("wgmma", [(WGMMA_M, n, 32) for n in widths if n <= 24 or n % 16 == 0], INT8)


WGMMA = Family(
    name="wgmma",
    module="wgmma",
    instructions=_instructions,
    typical=(WGMMA_M, 8),
    pipeline="TMA",
    member="warpgroup",
    member_warps=WARPGROUP_WARPS,
    most_ctas_per_sm=2,
    asynchronous=True,
    moves_registers=True,
)
