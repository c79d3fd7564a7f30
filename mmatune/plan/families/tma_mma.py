"""The plan of a tma_mma kernel: warps that multiply as an mma kernel's do, and one more that loads by TMA."""

from mmatune.isa.families.wgmma import WARPGROUP_WARPS
from mmatune.isa.gpus import MAX_REGISTERS
from mmatune.isa.instructions import WARP
from mmatune.isa.types import FP8
from mmatune.isa.warp_tile import WarpTile
from mmatune.plan.base import Registers
from mmatune.plan.cached import cached_property
from mmatune.plan.fragments import FragmentPlan
from mmatune.plan.tma import TmaPlan

_LOADING_REGISTERS, _COPYING_REGISTERS = 40, 56  # that a producer keeps, so as not to spill


class TmaMmaPlan(FragmentPlan, TmaPlan):
    load_space = "shared::cta"  # for the cluster's, ptxas would call a subroutine
    shares_ring = False

    @property
    def widths(self) -> tuple[int, int]:
        return self.config.tile[:2]

    @cached_property
    def warp_tiles(self) -> tuple[WarpTile, WarpTile]:
        a, b = (
            WarpTile(each.rows, self.config.tile[2], self.input_bits, each.k_major, each.swizzle, False)
            for each in (self.a, self.b)
        )
        return a, b

    @property
    def has_unit_scales(self) -> bool:
        """A GeForce card sums fp8 in f32 at half its rate, except in the block-scaled instruction."""
        problem = self.problem
        is_plain_fp8 = problem.a in FP8 and problem.acc == "f32" and not problem.scale_format
        return is_plain_fp8 and self.gpu.peaks.f16_sums > 1

    @property
    def _working_warps(self) -> int:
        return self.consumers + 1 + self.copying_warps

    @property
    def threads(self) -> int:
        """setmaxnreg needs whole warpgroups."""
        return (self.consumers + WARPGROUP_WARPS if self.registers.moved else self._working_warps) * WARP

    @cached_property
    def registers(self) -> Registers:
        """Consumers that need more than an even share take them from the producer's warpgroup."""
        ctas, (groups, rest) = self.config.ctas_per_sm, divmod(self.consumers, WARPGROUP_WARPS)
        even = Registers.of_warps(self._working_warps * ctas)
        if rest or self.registers_needed <= even.entry:
            return even
        entry = Registers.of_warps((self.consumers + WARPGROUP_WARPS) * ctas).entry
        producer = _COPYING_REGISTERS if self.copying_warps else _LOADING_REGISTERS
        consumer = min(Registers.left_for_each(groups, entry, producer), MAX_REGISTERS // 8 * 8)
        return Registers(entry, producer, consumer) if consumer > even.entry else even


PLAN = TmaMmaPlan
