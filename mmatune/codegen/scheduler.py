"""Which tiles, and which part of their K, a CTA computes, and in what order."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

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


class Scheduler:
    """A persistent cluster takes every unit of work whose number is its own, modulo the size of the grid."""

    def __init__(self, ptx: Builder, plan: Plan, cta: Cta, rows: Reg, columns: Reg, k: Reg) -> None:
        self._ptx, self._plan, self._cta = ptx, plan, cta
        config = plan.config
        self._rows = rows.ceil_div(config.tile[0] * config.cluster[0])
        self._columns = columns.ceil_div(config.tile[1] * config.cluster[1])
        self._tiles = self._rows * self._columns
        self._all_tiles = self._tiles * (ptx.parameter("batch") if plan.problem.batch > 1 else 1)
        # Every split takes as many passes. Those past the end of K load zeros.
        self._passes = k.ceil_div(plan.body_k * config.split_k)

    @contextmanager
    def tiles(self) -> Iterator[Tile]:
        with self._streamed() if self._plan.config.stream_k else self._whole() as tile:
            yield tile

    @contextmanager
    def _whole(self) -> Iterator[Tile]:
        ptx, plan, cta, splits = self._ptx, self._plan, self._cta, self._plan.workspace_splits
        units = self._all_tiles * splits
        with (
            ptx.when(cta.cluster < units, "no_work"),
            ptx.loop("unit", cta.cluster, units, cta.clusters) as unit,
        ):
            number = unit // splits
            sharing = Sharing(unit, number * splits, splits) if splits > 1 else None
            split = unit - sharing.first if sharing else cta.split
            k = split * self._passes * plan.body_k if plan.config.split_k > 1 else 0
            yield self._tile(number, k, self._passes, sharing)

    @contextmanager
    def _streamed(self) -> Iterator[Tile]:
        """Whole waves go as usual. The passes of the tiles left over are laid end to end and shared out.

        A share is no longer than a tile, so it meets at most two. Cluster c's part of leftover tile t
        goes to slot c + t, which makes the slots of a tile consecutive.
        """
        ptx, cta, passes = self._ptx, self._cta, self._passes
        waves = self._all_tiles // cta.clusters
        leftover = (self._all_tiles - waves * cta.clusters) * passes
        share = leftover.ceil_div(cta.clusters).at_least(self._plan.least_stream_passes).at_most(passes)
        start = cta.cluster * share
        stop = (start + share).at_most(leftover)
        first_met = start // passes
        with ptx.loop("unit", 0, waves + 2) as turn:
            whole = turn < waves
            met = first_met + turn - waves
            begins = met * passes
            low, high = start.at_least(begins), stop.at_most(begins + passes)
            with ptx.when(whole | (low < high), "no_work"):
                first_sharer = begins // share
                sharers = (begins + passes - 1) // share - first_sharer + 1
                number = whole.select(turn * cta.clusters + cta.cluster, waves * cta.clusters + met)
                yield self._tile(
                    number,
                    k=whole.select(0, low - begins) * self._plan.body_k,
                    passes=whole.select(passes, high - low),
                    sharing=Sharing(cta.cluster + met, first_sharer + met, whole.select(1, sharers)),
                )

    def _tile(self, number: Reg, k: Value, passes: Reg, sharing: Sharing | None) -> Tile:
        if self._plan.problem.batch == 1:
            return Tile(*self._corner(number), k, passes, sharing)
        batch = number // self._tiles
        return Tile(*self._corner(number - batch * self._tiles), k, passes, sharing, batch)

    def _corner(self, number: Reg) -> tuple[Reg, Reg]:
        """Tiles are numbered across a band of `group`, then along it, so that a wave shares its inputs in L2.

        Every other band runs backwards, and so starts on what the last one left in L2.
        """
        config, down_first = self._plan.config, self._plan.config.raster == "m"
        breadth, length = (self._rows, self._columns) if down_first else (self._columns, self._rows)
        band = number // length // config.group
        edge = band * config.group
        width = (breadth - edge).at_most(config.group)
        within = number - edge * length
        along = within // width
        across = edge + within - along * width
        along = (band % 2).equals(0).select(along, length - 1 - along)
        row, column = (across, along) if down_first else (along, across)
        return (
            (row * config.cluster[0] + self._cta.row) * config.tile[0],
            (column * config.cluster[1] + self._cta.column) * config.tile[1],
        )
