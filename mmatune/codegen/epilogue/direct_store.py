"""Epilogues in which the threads store the output themselves, whatever its alignment."""

from collections.abc import Iterator, Mapping
from typing import Protocol

from mmatune.codegen.accumulator import Accumulator, Cell, cells
from mmatune.codegen.epilogue.addend import StagedAddend
from mmatune.codegen.epilogue.fused import FusedEpilogue
from mmatune.codegen.matrices import Window
from mmatune.codegen.ptx.builder import Address, Builder, Reg
from mmatune.codegen.ptx.numbers import load_into, pack, singly, store
from mmatune.codegen.scheduler import Tile
from mmatune.codegen.threads import Consumer
from mmatune.plan import Plan, TmaPlan
from mmatune.plan.sources import CHUNK
from mmatune.plan.staging import STRIP_ROWS

_QUAD = 4  # the lanes that share a row


class OutputWriter(Protocol):
    def store(self, tile: Tile, sums: Accumulator) -> None: ...

    def drain(self) -> None:
        """Emitted before the member leaves."""
        return


class Scatter(OutputWriter):
    """Straight from the registers: four lanes' pairs are neighbours, or if transposed eight lanes' elements."""

    def __init__(self, ptx: Builder, plan: TmaPlan, thread: Consumer, addend: StagedAddend) -> None:
        self._ptx, self._plan, self._thread, self._addend = ptx, plan, thread, addend

    def store(self, tile: Tile, sums: Accumulator) -> None:
        """A slab at a time. The addend may be the output itself, so ptxas moves no load of it above a store."""
        ptx, plan = self._ptx, self._plan
        output = Window(ptx, plan, "c", tile, *self._thread.first_element(tile))
        for band, columns, addends in self._batches(tile, sums):
            places, fused = cells(plan, band, columns), FusedEpilogue(ptx, plan, self._thread, tile)
            for cell, registers in self._accesses(places, fused(places, sums.values(band, columns), addends)):
                address, inside = output.at(cell)
                store(ptx, "global", address, registers, inside)

    def _batches(self, tile: Tile, sums: Accumulator) -> Iterator[tuple[int, range, list[Reg] | None]]:
        if tile.piece:
            yield 0, sums.columns, None
            return
        for slab in self._plan.staging.slabs:
            yield slab.row // self._plan.band_rows[0], slab.span, self._addend.read(slab)

    def _accesses(self, places: list[Cell], values: list[Reg]) -> list[tuple[Cell, list[Reg]]]:
        out = self._plan.problem.out
        if self._plan.stores_pairs:
            return [(places[i], pack(values[i : i + 2], out)) for i in range(0, len(places), 2)]
        return [(cell, [value]) for cell, value in zip(places, singly(values, out), strict=True)]


class Strips(OutputWriter):
    """Each warp turns its rows round in a `buffer` of its own, eight at a time, and stores 16 bytes a lane."""

    def __init__(self, ptx: Builder, plan: Plan, thread: Consumer, buffer: Reg) -> None:
        self._ptx, self._plan, self._thread, self._buffer = ptx, plan, thread, buffer

    def store(self, tile: Tile, sums: Accumulator) -> None:
        plan = self._plan
        rows = _Rows(self._ptx, plan, self._thread, tile, self._buffer)
        pitch, height = plan.band_rows
        for first in sums.columns[:: plan.strip.columns]:
            columns = sums.columns[first:][: plan.strip.columns]
            fused = FusedEpilogue(self._ptx, plan, self._thread, tile)
            for band in range(len(sums.bands)):
                values = self._output_values(fused, sums, band, columns)
                for row in range(band * pitch, band * pitch + height, STRIP_ROWS):
                    rows.store(row, columns, values)

    def _output_values(
        self, fused: FusedEpilogue, sums: Accumulator, band: int, columns: range
    ) -> dict[Cell, Reg]:
        places = cells(self._plan, band, columns)
        return dict(zip(places, fused(places, sums.values(band, columns)), strict=True))


class _Rows:
    """A row lies as far into a 16-byte chunk of the buffer as it will into one of the output.

    Whole chunks are then aligned at both ends of the copy, and only the elements at a row's two ends go
    singly. That shift is the same in every strip of a tile.
    """

    def __init__(self, ptx: Builder, plan: Plan, thread: Consumer, tile: Tile, buffer: Reg) -> None:
        self._ptx, self._plan, self._thread, self._size = ptx, plan, thread, plan.output_size
        (top, left), (row, pair), strip = thread.corner(tile), thread.quad(), plan.strip
        # Eight lanes read two rows at once, and these two are 64 bytes apart in the banks.
        apart, quad = _QUAD * CHUNK // strip.skew, thread.lane // _QUAD
        read_row = quad % 2 * apart + quad // 2 % apart + quad // (2 * apart) * (2 * apart)
        self._output = Window(ptx, plan, "c", tile, top + read_row, left)
        self._columns = self._output.columns_left.clamped(plan.part[1])
        self._place = thread.lane % _QUAD
        self._written = buffer + row * strip.pitch + pair * (2 * self._size)
        self._read, self._head = buffer + read_row * strip.pitch, ptx.variable(0)
        if not plan.output_aligned:
            self._written += Window(ptx, plan, "c", tile, top + row, left).pointer.narrowed() % CHUNK
            shift = self._output.pointer.narrowed() % CHUNK
            self._read, self._head = self._read + shift, (self._head - shift) % CHUNK

    def store(self, row: int, columns: range, values: Mapping[Cell, Reg]) -> None:
        self._thread.sync_warp()
        for column in columns[::8]:
            self._write(column - columns.start, [values[row, column], values[row, column + 1]])
        self._thread.sync_warp()
        wanted = (self._columns - columns.start).clamped(len(columns)) * self._size
        length = self._output.rows_left.exceeds(row).select(wanted, 0)
        target = Address(self._output.row(row), columns.start * self._size)
        chunks = range(0, len(columns) * self._size, _QUAD * CHUNK)
        self._copy(target, self._head + self._place * CHUNK, chunks, CHUNK, length)
        if not self._plan.output_aligned:
            singles, first = range(0, CHUNK - self._size, _QUAD * self._size), self._place * self._size
            tail = self._head + (length.at_least(self._head) - self._head) // CHUNK * CHUNK
            self._copy(target, first, singles, self._size, length.at_most(self._head))
            self._copy(target, tail + first, singles, self._size, length)

    def _write(self, column: int, pair: list[Reg]) -> None:
        out, address = self._plan.problem.out, Address(self._written, column * self._size)
        if self._plan.output_aligned:
            store(self._ptx, "shared", address, pack(pair, out))
            return
        for index, value in enumerate(singly(pair, out)):
            store(self._ptx, "shared", address + index * self._size, [value])

    def _copy(self, target: Address, first: Reg, offsets: range, nbytes: int, end: Reg) -> None:
        """The pieces at these offsets from `first`, of those that stop at `end` or sooner."""
        ptx, room = self._ptx, end - first
        source, target = Address(self._read + first), Address(target.base.advanced(first, 1), target.offset)
        kind, count = ("b32", 4) if nbytes == CHUNK else (f"b{8 * nbytes}", 1)
        for offset in offsets:
            registers, inside = [ptx.reg(kind) for _ in range(count)], room.exceeds(offset + nbytes - 1)
            # Under the predicate too, it would leave ptxas to keep the registers alive through the main loop.
            load_into(ptx, "shared", source + offset, registers)
            store(ptx, "global", target + offset, registers, inside)
