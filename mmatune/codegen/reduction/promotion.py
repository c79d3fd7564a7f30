"""Partial accumulation: the instructions' sums are added into totals, times their block scales if any."""

from mmatune.codegen.accumulator import Accumulator, Cell, cells
from mmatune.codegen.matrices import row_address
from mmatune.codegen.ptx.builder import Address, Builder, Reg
from mmatune.codegen.ptx.numbers import add_into, clear, load_into, multiply_add, zero
from mmatune.codegen.scheduler import Tile
from mmatune.codegen.threads import Consumer
from mmatune.plan import Plan
from mmatune.problem import SCALE_BLOCK

_SCALE_SIZE = 4


class Promotion:
    """For one tile. The totals start at zero."""

    def __init__(self, ptx: Builder, plan: Plan, thread: Consumer, tile: Tile) -> None:
        self._ptx, self._plan = ptx, plan
        self.totals = Accumulator.declare(ptx, plan, plan.sum_type)
        for band in self.totals.bands:
            clear(band)
        self._scales = _BlockScales(ptx, plan, thread, tile) if plan.problem.scales == "block" else None
        self._factors: dict[Cell, Reg] = {}

    def add(self, partial: Accumulator, band: int, columns: range) -> None:
        """Each interval of K is added in pieces, of which the first starts at the part's corner."""
        totals, addends = self.totals.registers(band, columns), partial.values(band, columns)
        if self._scales is None:
            add_into(self._ptx, totals, addends)
            return
        if band == 0 and columns.start == 0:
            self._factors = self._scales.take()
        for total, addend, cell in zip(totals, addends, cells(self._plan, band, columns), strict=True):
            self._ptx.emit("fma.rn.f32", total, addend, self._factors[cell], total)

    def add_all(self, partial: Accumulator) -> None:
        for band in range(len(partial.bands)):
            self.add(partial, band, partial.columns)


class _BlockScales:
    """They are loaded a whole interval before they are used, which hides the latency of L2."""

    def __init__(self, ptx: Builder, plan: Plan, thread: Consumer, tile: Tile) -> None:
        self._ptx, self._interval, self._batch = ptx, plan.config.promote_k or 0, tile.batch
        step = -1 if plan.config.swap else 1
        self._m = thread.first_element(tile)[::step][0]
        self._n = thread.corner(tile)[::step][1]
        self._k = ptx.variable(tile.k)
        run = plan.scale_run
        every = [cell for band in range(plan.repeats[0]) for cell in cells(plan, band, range(plan.part[1]))]
        self._keys = {cell: (cell[::step][0], cell[::step][1] // run * run) for cell in every}
        self._a = {m: zero(ptx, "f32") for m in sorted({m for m, _ in self._keys.values()})}
        self._b = {n: zero(ptx, "f32") for n in sorted({n for _, n in self._keys.values()})}
        self._load()

    def take(self) -> dict[Cell, Reg]:
        """The factor of each cell for this interval."""
        products = {
            (m, n): multiply_add(self._a[m], self._b[n], None) for m, n in sorted({*self._keys.values()})
        }
        self._k.set(self._k + self._interval)
        self._load()
        return {cell: products[key] for cell, key in self._keys.items()}

    def _load(self) -> None:
        ptx = self._ptx
        m, n, blocks = ptx.parameter("m"), ptx.parameter("n"), ptx.parameter("k").ceil_div(SCALE_BLOCK)
        block = (self._k // SCALE_BLOCK).at_most(blocks - 1)  # past K the sums are zero
        batch = self._batch * _SCALE_SIZE if self._batch else None  # M times the size could pass 32 bits
        first = row_address(ptx, "scale_a", batch, blocks, block * _SCALE_SIZE, m)
        first, left = first.advanced(self._m, _SCALE_SIZE), m - self._m
        for offset, register in self._a.items():
            load_into(
                ptx, ptx.read_only, Address(first, offset * _SCALE_SIZE), [register], left.exceeds(offset)
            )
        rows = n.ceil_div(SCALE_BLOCK)
        for offset, register in self._b.items():
            row = ((self._n + offset) // SCALE_BLOCK).at_most(rows - 1)
            address = row_address(ptx, "scale_b", self._batch, rows, row, blocks * _SCALE_SIZE)
            load_into(ptx, ptx.read_only, Address(address.advanced(block, _SCALE_SIZE)), [register])
