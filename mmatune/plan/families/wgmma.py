"""The plan of a wgmma kernel: a producer warpgroup that loads by TMA, and consumer warpgroups.

With several consumer warpgroups or two CTAs an SM, `setmaxnreg` gives the consumers the producer's registers.
"""

from mmatune.isa.families.wgmma import WARPGROUP_WARPS, WGMMA_M
from mmatune.isa.gpus import MAX_REGISTERS, REGISTERS_PER_SM
from mmatune.plan.base import MAX_SLICES, Registers
from mmatune.plan.cached import cached_property
from mmatune.plan.families.wgmma_order import Loop, LoopKnobs, order
from mmatune.plan.tma import TmaPlan

PRODUCER_REGISTERS = 24  # the least that setmaxnreg takes
_ROOMY_PRODUCER_REGISTERS = 40  # one that issues many boxes spills with fewer
_ROOM = 40  # registers beside its accumulators with which a consumer can spare the producer that many
# ptxas keeps wgmma's accumulators out of R0 to R23, and reserves two more registers.
BESIDE_WGMMA = 26
# A promotion's totals may use the low registers, all but those for addresses and counters.
_BESIDE_TOTALS = 16


class WgmmaPlan(TmaPlan):
    @property
    def threads(self) -> int:
        return (self.consumers + 1) * self.member_threads

    @property
    def band_rows(self) -> tuple[int, int]:
        return WGMMA_M, WGMMA_M // WARPGROUP_WARPS

    @cached_property
    def _entry_registers(self) -> int:
        return REGISTERS_PER_SM // (self.threads * self.config.ctas_per_sm) // 8 * 8

    def _consumer_registers(self, producer: int) -> int:
        if self._entry_registers > MAX_REGISTERS:
            return MAX_REGISTERS
        return Registers.left_for_each(self.consumers, self._entry_registers, producer)

    @cached_property
    def registers(self) -> Registers:
        if (entry := self._entry_registers) > MAX_REGISTERS:
            return Registers(MAX_REGISTERS, MAX_REGISTERS, MAX_REGISTERS)
        consumer = self._consumer_registers(_ROOMY_PRODUCER_REGISTERS)
        has_fragments = self.config.a_from != "shared"
        is_busy = self.problem.groups or self.problem.weights  # its producer spills with the least
        if consumer < max(self.accumulator_registers + _ROOM, entry + 8) or (has_fragments and not is_busy):
            consumer = self._consumer_registers(PRODUCER_REGISTERS)
        producer = entry * (self.consumers + 1) - consumer * self.consumers
        return Registers(entry, min(producer, _ROOMY_PRODUCER_REGISTERS), consumer)

    @property
    def own_scales(self) -> int:
        """Those of B's block scales that one thread reads for an interval of K."""
        if not self.scales:
            return 0
        if self.scales_each_column:
            return 2 * self.repeats[0] if self.config.swap else self.part[1] // 4
        return self.scales.runs // (self.scales.together if self.config.swap else 1)

    def registers_needed(self, partial: int, held: int) -> int:
        """By a consumer that holds so many sums, of which wgmma writes `partial`. A's fragments are extra."""
        scales = self.own_scales * (1 + 2 * self.repeats[0]) if not self.config.swap else 0
        maxima = 2 * self.maxima.count if self.maxima else 0  # and the scales that come of them
        if self.problem.scales == "row" and self.problem.epilogue.gating:
            # ptxas holds the scales of all a thread's columns at once, and if swapped their addresses too.
            scales = self.part[1] // (2 if self.config.swap else 4)
        # Swapped bands store to the same rows, whose addresses ptxas keeps from one band to the next.
        is_kept = self.sums_per_output[0] > 1 and self.repeats[0] > 1 and self.cluster_splits == 1
        addresses = self.part[1] // 2 + 4 if is_kept else 0
        # A band's packed words and the factors of its two rows, and the constants that unpack them.
        codes = self.repeats[0] * (4 + 2 * self.weight_scales.factors) + 4 if self.weight_scales else 0
        return codes + max(partial + BESIDE_WGMMA, held + _BESIDE_TOTALS + max(scales, maxima, addresses))

    @property
    def _promotes_inside(self) -> bool:
        return self.config.promote_k is not None and self.config.promote_k <= self.body_k

    @cached_property
    def turns(self) -> int:
        """The fewest whose partial accumulator fits beside the totals. Each turn adds a wait."""
        if not self._promotes_inside:
            return 1
        blocks, most = self.repeats[0] * self.repeats[1], self._consumer_registers(PRODUCER_REGISTERS)
        for turns in range(1, blocks // (2 if self.config.overlap == "halves" else 1) + 1):
            partial = self.part_registers * self.partials // turns
            if blocks % turns == 0 and self.registers_needed(partial, partial + self.total_registers) <= most:
                return turns
        return 1

    @cached_property
    def loop(self) -> Loop:
        c = self.config
        sizes = (
            c.tile[2],
            c.instr[2],
            self.repeats,
            c.promote_k if self._promotes_inside else None,
            self.turns,
        )
        return order(LoopKnobs(*sizes, c.unroll, c.commit_k, c.in_flight, c.release, c.overlap, c.a_from))

    @property
    def stages_at_end(self) -> int:
        return sum(op.kind == "release" for op in self.loop.drain)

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
        if (
            config.in_flight < 2
            and config.release == "early"
            and config.a_from == "shared"
            and self.turns == 1
        ):
            return 2  # the usual case, which the search meets too often to order a loop for
        return max(self.loop.stages_held, 2) if self.has_loop else 2


PLAN = WgmmaPlan
