"""The plan of a tcgen05 kernel: epilogue warps, a warp that loads by TMA, and one that issues the products.

A member is one epilogue warp. It takes its part of an accumulator out of tensor memory whole, in the layout of
mma.sync, and so frees that accumulator before it begins on the output.
"""

from mmatune.arithmetic import ceil_div
from mmatune.isa.families.tcgen05 import COLUMNS, LANES, LEAST_COLUMNS, PAIR_M
from mmatune.isa.gpus import SMEM_RESERVED
from mmatune.isa.instructions import WARP
from mmatune.plan.base import Registers
from mmatune.plan.cached import cached_property
from mmatune.plan.sources import Input
from mmatune.plan.tma import BARRIER_BYTES, TmaPlan

BAND_ROWS = 16  # the lanes of one tcgen05.ld
PROMOTED_COLUMNS = 32  # that a warp loads at a time, to add them to its totals
ATOM_COLUMNS = 4  # of tensor memory, that an atom of scales takes
ANSWERS, ANSWER_BYTES = 2, 16  # of cluster launch control


class Tcgen05Plan(TmaPlan):
    shares_ring = False  # the epilogue's warps never read it

    @property
    def instruction_ctas(self) -> int:
        return 2 if self.config.instr[0] == PAIR_M else 1

    def _reads(self, tensor: Input) -> tuple[bool, int]:
        return self.input_bits in (8, 16), super()._reads(tensor)[1]

    # Warps and registers

    @property
    def least_tile(self) -> tuple[int, int]:
        return min(self.config.instr[0], LANES), self.config.instr[1]

    @property
    def block(self) -> tuple[int, int]:
        return BAND_ROWS, max(self.part[1], 1)

    @property
    def band_rows(self) -> tuple[int, int]:
        return BAND_ROWS, BAND_ROWS

    @property
    def issuing_warp(self) -> int:
        """The loading warp is before it. Those that gather, or the one that asks for work, follow."""
        return self.consumers + 1

    @property
    def threads(self) -> int:
        return (self.issuing_warp + 1 + self.copying_warps + self.takes_over_work) * WARP

    @property
    def tile_followers(self) -> int:
        """The threads of a cluster that go through the tiles: whole warps, but for the one lane that starts TMA."""
        issuers = self.cluster_size // self.instruction_ctas
        return self.cluster_size * ((self.consumers + self.copying_warps) * WARP + 1) + issuers * WARP

    @cached_property
    def registers(self) -> Registers:
        return Registers.of_warps(self.threads // WARP * self.config.ctas_per_sm)

    @property
    def partial_registers(self) -> int:
        """Every sum is loaded into a register of its own, whatever its type."""
        if self.config.promote_k is None:
            return self.part[0] * self.part[1] // WARP
        return BAND_ROWS * min(self.part[1], PROMOTED_COLUMNS) // WARP

    # Tensor memory: the accumulators, and then the scales of one stage

    @property
    def scale_column(self) -> int:
        return self.config.accumulators * self.config.tile[1]

    @property
    def used_columns(self) -> int:
        return self.scale_column + sum(each.bands * each.atoms for each in self.microscales) * ATOM_COLUMNS

    @property
    def allocated_columns(self) -> int:
        return max(1 << (self.used_columns - 1).bit_length(), LEAST_COLUMNS)

    # Shared memory

    @property
    def shared_bytes(self) -> int:
        """Enough that an SM holds no more CTAs than its tensor memory does.

        One more would wait for its allocation, and two clusters could then each wait for the other.
        """
        too_many = COLUMNS // self.allocated_columns + 1
        crowding = (self.gpu.smem_per_block + SMEM_RESERVED) // too_many - SMEM_RESERVED
        return max(super().shared_bytes, crowding + 1)

    @property
    def stage_readers(self) -> int:
        """One commit from each CTA, or pair, that reads what this CTA sends."""
        down, across = self.config.cluster
        return ceil_div(down, self.instruction_ctas) + across - 1

    @property
    def _other_barriers(self) -> int:
        """Two for each accumulator, and two's room for the allocation's address. Then those of launch control."""
        answers = ANSWERS * (ANSWER_BYTES // BARRIER_BYTES + 2) + 1 if self.takes_over_work else 0
        return 2 * self.config.accumulators + 2 + answers


PLAN = Tcgen05Plan
