"""Which tiles, and which part of their K, a CTA computes, and in what order."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from mmatune.codegen.groups import GroupTable
from mmatune.codegen.ptx.builder import Builder, Reg, Value
from mmatune.codegen.threads import Cta
from mmatune.plan import Plan


@dataclass(frozen=True)
class Sharing:
    """A tile's partial sums lie in `count` consecutive slots of the workspace, from `first`."""

    own: Reg
    first: Reg
    count: Value


@dataclass(frozen=True)
class Tile:
    """The first row, column and k of a piece of work, and its passes through the main loop."""

    row: Reg
    column: Reg
    k: Value
    passes: Reg
    sharing: Sharing | None = None
    batch: Reg | None = None  # which product, if there are several
    piece: tuple[Reg, Reg] | None = None  # the corner of a warp's sums, once a reduction has dealt them anew
    group: Reg | None = None
    group_end: Reg | None = None

    @property
    def matrix(self) -> Reg | None:
        """Which B, with its scales, if there are several."""
        return self.group or self.batch

    @property
    def rows_end(self) -> Reg:
        """Along the problem's M, nothing from here on is the tile's to write."""
        return self.group_end or self.row.ptx.parameter("m")


class Scheduler:
    """A persistent cluster takes every unit of work whose number is its own, modulo the size of the grid.

    Its parameters are those of `Grid.schedule`.
    """

    def __init__(self, ptx: Builder, plan: Plan, cta: Cta) -> None:
        self._ptx, self._plan, self._cta = ptx, plan, cta

    @contextmanager
    def tiles(self) -> Iterator[Tile]:
        ptx, cta, units = self._ptx, self._cta, self._number("units")
        with (
            ptx.when(cta.cluster < units, "no_work"),
            ptx.loop("unit", cta.cluster, units, cta.clusters) as unit,
            self._streamed(unit) if self._plan.config.stream_k else nullcontext(self._whole(unit)) as tile,
        ):
            yield tile

    def initialise(self) -> None:
        """Any barriers of its own, by the one thread that sets up the CTA's."""

    def loads_begin(self) -> None:
        """What the thread that starts TMA does first in each tile."""

    def serve(self, warp: Reg) -> None:
        """The work of any warp of its own, which is the CTA's last."""

    def _number(self, name: str) -> Reg:
        return self._ptx.parameter(name)

    def _over(self, dividend: Reg, name: str) -> Reg:
        return dividend.over(name)

    def _whole(self, unit: Reg) -> Tile:
        """Every split takes as many passes. Those past the end of K load zeros."""
        plan, splits, passes = self._plan, self._plan.workspace_splits, self._ptx.parameter("passes")
        number = unit // splits
        sharing = Sharing(unit, number * splits, splits) if splits > 1 else None
        split = unit - sharing.first if sharing else self._cta.split
        k = split * passes * plan.body_k if plan.config.split_k > 1 else 0
        return self._tile(number, k, passes, sharing)

    @contextmanager
    def _streamed(self, unit: Reg) -> Iterator[Tile]:
        """Whole waves go as usual. The passes of the tiles left over are laid end to end and shared out.

        A share is no longer than a tile, so it meets at most two, and is two units. Share s's part of leftover
        tile t goes to slot s + t, which makes the slots of a tile consecutive.
        """
        ptx = self._ptx
        passes, whole_units, shares, length = map(ptx.parameter, ("passes", "whole_units", "shares", "share"))
        whole, past = unit < whole_units, unit - whole_units
        second = (past >= shares).select(1, 0)
        share = past - second * shares
        start = share * length
        stop = (start + length).at_most(ptx.parameter("leftover"))
        met = start.over("passes") + second
        begins = met * passes
        low, high = start.at_least(begins), stop.at_most(begins + passes)
        with ptx.when(whole | (low < high), "no_work"):
            first_sharer = begins.over("share")
            sharers = (begins + passes - 1).over("share") - first_sharer + 1
            yield self._tile(
                whole.select(unit, whole_units + met),
                k=whole.select(0, low - begins) * self._plan.body_k,
                passes=whole.select(passes, high - low),
                sharing=Sharing(share + met, first_sharer + met, whole.select(1, sharers)),
            )

    def _tile(self, number: Reg, k: Value, passes: Reg, sharing: Sharing | None) -> Tile:
        if self._plan.problem.batch == 1:
            return Tile(*self._corner(number), k, passes, sharing)
        batch = number.over("blocks")
        return Tile(*self._corner(number - batch * self._ptx.parameter("blocks")), k, passes, sharing, batch)

    def _corner(self, number: Reg) -> tuple[Reg, Reg]:
        (row, column), config = self._block(number), self._plan.config
        return (
            (row * config.cluster[0] + self._cta.row) * config.tile[0],
            (column * config.cluster[1] + self._cta.column) * config.tile[1],
        )

    def _block(self, number: Reg) -> tuple[Reg, Reg]:
        """Tiles are numbered across a band of `group`, then along it, so that a wave shares its inputs in L2.

        Every other band runs backwards, and so starts on what the last one left in L2.
        """
        config = self._plan.config
        band = self._over(number, "band_blocks")
        within, is_last = number - band * self._number("band_blocks"), band.equals(self._number("last_band"))
        along = is_last.select(self._over(within, "last_width"), within // config.group)
        across = (
            band * config.group + within - along * is_last.select(self._number("last_width"), config.group)
        )
        along = (band % 2).equals(0).select(along, self._number("band_length") - 1 - along)
        return (across, along) if config.raster == "m" else (along, across)


class GroupScheduler(Scheduler):
    """The groups' blocks lie one after another along M. Only the device knows how many, so it divides for itself."""

    def __init__(self, ptx: Builder, plan: Plan, cta: Cta, table: GroupTable) -> None:
        super().__init__(ptx, plan, cta)
        self._table = table

    def _number(self, name: str) -> Reg:
        config, along_m, along_n = self._plan.config, self._table.blocks, self._ptx.parameter("blocks_n")
        breadth, length = (along_m, along_n) if (config.raster == "m") != config.swap else (along_n, along_m)
        return {
            "units": lambda: along_m * along_n * self._plan.workspace_splits,
            "band_length": lambda: length,
            "last_band": lambda: (breadth - 1) // config.group,
            "band_blocks": lambda: breadth.at_most(config.group) * length,
            "last_width": lambda: (breadth - 1) % config.group + 1,
        }[name]()

    def _over(self, dividend: Reg, name: str) -> Reg:
        return self._ptx.compute("b32", "div.u32", dividend, self._number(name))

    def _tile(self, number: Reg, k: Value, passes: Reg, sharing: Sharing | None) -> Tile:
        config, n_axis = self._plan.config, self._plan.n_axis
        block, own = self._block(number), (self._cta.row, self._cta.column)
        group, first, end = self._table.find(block[1 - n_axis])
        m = first + own[1 - n_axis] * config.tile[1 - n_axis]
        n = (block[n_axis] * config.cluster[n_axis] + own[n_axis]) * config.tile[n_axis]
        row, column = (n, m) if config.swap else (m, n)
        return Tile(row, column, k, passes, sharing, group=group, group_end=end)
