"""Which tiles a CTA computes, and in what order."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mmatune.codegen.builder import Builder, Reg
from mmatune.plan import Plan


@dataclass(frozen=True)
class Tile:
    """The first row and column of a tile of the output, and the K steps to take for it."""

    row: Reg
    column: Reg
    k_steps: Reg


class Scheduler:
    """A persistent CTA takes every tile whose number is its own, modulo the size of the grid.

    Tiles are numbered down the columns of a band of `group_rows` rows, so the tiles of one wave form
    a block and share their A and B in L2.
    """

    def __init__(self, ptx: Builder, plan: Plan, m: Reg, n: Reg, k: Reg) -> None:
        self._ptx, self._plan = ptx, plan
        self._rows, self._columns, self._k_steps = (
            extent.ceil_div(tile) for extent, tile in zip((m, n, k), plan.config.tile, strict=True)
        )

    @contextmanager
    def tiles(self) -> Iterator[Tile]:
        ptx, group, (tile_m, tile_n, _) = self._ptx, self._plan.group_rows, self._plan.config.tile
        first, count = ptx.special("%ctaid.x"), self._rows * self._columns
        with (
            ptx.when(first < count, "no_tile"),
            ptx.loop("tile", first, count, ptx.special("%nctaid.x")) as number,
        ):
            band_top = number // self._columns // group * group
            height = (self._rows - band_top).at_most(group)
            within = number - band_top * self._columns
            column = within // height
            row = band_top + within - column * height
            yield Tile(row * tile_m, column * tile_n, self._k_steps)
