"""The plan of a wgmma kernel: a producer warpgroup that loads by TMA, and consumer warpgroups."""

from functools import cached_property

from mmatune.isa.families.wgmma import WARPGROUP_WARPS, WGMMA_M
from mmatune.isa.gpus import MAX_REGISTERS, REGISTERS_PER_SM
from mmatune.plan.base import MAX_SLICES, Registers
from mmatune.plan.families.wgmma_order import Loop, LoopKnobs, order
from mmatune.plan.tma import TmaPlan

PRODUCER_REGISTERS = 24  # the least that setmaxnreg takes
_ROOMY_PRODUCER_REGISTERS = 40  # one that issues many boxes spills with fewer
_ROOM = 40  # registers beside its accumulators with which a consumer can spare the producer that many


class WgmmaPlan(TmaPlan):
    @property
    def threads(self) -> int:
        return (self.consumers + 1) * self.member_threads

    @property
    def band_rows(self) -> tuple[int, int]:
        return WGMMA_M, WGMMA_M // WARPGROUP_WARPS

    @cached_property
    def registers(self) -> Registers:
        entry = REGISTERS_PER_SM // (self.threads * self.config.ctas_per_sm) // 8 * 8
        if entry > MAX_REGISTERS:
            return Registers(MAX_REGISTERS, MAX_REGISTERS, MAX_REGISTERS)
        # The pool is what the CTA enters with, not the whole register file: 504 for three warpgroups.
        pool = entry * (self.consumers + 1)
        consumer = (pool - _ROOMY_PRODUCER_REGISTERS) // self.consumers // 8 * 8
        if consumer < max(self.accumulator_registers + _ROOM, entry + 8) or self.config.a_from != "shared":
            consumer = (pool - PRODUCER_REGISTERS) // self.consumers // 8 * 8
        return Registers(entry, min(pool - consumer * self.consumers, _ROOMY_PRODUCER_REGISTERS), consumer)

    @cached_property
    def loop(self) -> Loop:
        c = self.config
        inside = c.promote_k if c.promote_k is not None and c.promote_k <= self.body_k else None
        sizes = c.tile[2], c.instr[2], self.repeats, inside
        return order(LoopKnobs(*sizes, c.unroll, c.commit_k, c.in_flight, c.release, c.overlap, c.a_from))

    @property
    def has_loop(self) -> bool:
        """Whether the knobs are sound enough to order a main loop from. If not, a rule says why."""
        c = self.config
        depths = (c.tile[2], c.promote_k or 0, c.commit_k or 0)
        small = 0 < self.repeats[0] * self.repeats[1] <= 64 and c.tile[2] // c.instr[2] <= MAX_SLICES
        return small and not any(depth % c.instr[2] for depth in depths)

    @property
    def least_stages(self) -> int:
        config = self.config
        if config.in_flight < 2 and config.release == "early" and config.a_from == "shared":
            return 2  # the usual case, which the search meets too often to order a loop for
        return max(self.loop.stages_held, 2) if self.has_loop else 2


PLAN = WgmmaPlan
