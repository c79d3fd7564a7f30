"""Partial accumulation: the instructions' sums are added into totals, times their block scales if any."""

from collections.abc import Mapping, Sequence

from mmatune.codegen.accumulator import Accumulator, Cell, cells
from mmatune.codegen.ptx.builder import Builder, Reg
from mmatune.codegen.ptx.numbers import add_into, clear, unpack
from mmatune.plan import Plan


class Promotion:
    """For one tile. The totals start at zero."""

    def __init__(self, ptx: Builder, plan: Plan) -> None:
        self._ptx, self._plan = ptx, plan
        self.totals = Accumulator.declare(ptx, plan, plan.sum_type)
        for band in self.totals.bands:
            clear(band)

    def add(self, partial: Sequence[Reg], band: int, columns: range, factors: Mapping[Cell, Reg]) -> None:
        """`factors` is empty unless there are block scales."""
        totals, addends = self.totals.registers(band, columns), unpack(partial, self._plan.problem.acc)
        if not factors:
            add_into(self._ptx, totals, addends)
            return
        for total, addend, cell in zip(totals, addends, cells(self._plan, band, columns), strict=True):
            self._ptx.emit("fma.rn.f32", total, addend, factors[cell], total)

    def add_all(self, partial: Accumulator, factors: Mapping[Cell, Reg]) -> None:
        for band, registers in enumerate(partial.bands):
            self.add(registers, band, partial.columns, factors)
