"""An aligned output goes through shared memory and out by TMA, which drops what is out of range."""

from collections.abc import Mapping

from mmatune.codegen.accumulator import Accumulator, cells
from mmatune.codegen.epilogue.direct_store import Owns
from mmatune.codegen.epilogue.fused import FusedEpilogue
from mmatune.codegen.families.wgmma.operands import swizzled
from mmatune.codegen.ptx.builder import Address, Builder, Reg
from mmatune.codegen.ptx.hopper import Tma, commit_stores, fence_async_proxy, wait_for_store_reads
from mmatune.codegen.ptx.numbers import pack, store
from mmatune.codegen.scheduler import Tile
from mmatune.codegen.threads import Consumer
from mmatune.plan import TmaPlan
from mmatune.plan.staging import OutputSlab

_STRIDE = 32  # bytes of a row that one stmatrix.x4, or one pair of 32-bit stores, covers


class TmaStore:
    """The last stores of a tile are left in flight under the next tile's main loop."""

    def __init__(
        self, ptx: Builder, plan: TmaPlan, shared: Reg, maps: Mapping[str, Tma], thread: Consumer
    ) -> None:
        self._ptx, self._plan, self._maps, self._thread = ptx, plan, maps, thread
        self._buffers = shared + thread.group * plan.staging.nbytes

    def store(self, tile: Tile, sums: Accumulator, owns: Owns) -> None:
        ptx, thread, staging = self._ptx, self._thread, self._plan.staging
        top = tile.row + thread.part[0] * self._plan.part[0]
        left = tile.column + thread.part[1] * self._plan.part[1]
        for turn, slabs in enumerate(staging.rounds):
            first = turn % staging.buffers * staging.buffer_bytes
            placed = [(slab, first + i * staging.slab_bytes, owns(slab)) for i, slab in enumerate(slabs)]
            if turn == 0 or staging.buffers == 1:
                self.drain()
                thread.sync_member()
            for slab, offset, owned in placed:
                with ptx.when(owned):
                    band = slab.row // self._plan.band_rows[0]
                    fused = FusedEpilogue(ptx, self._plan, thread, tile)
                    values = fused(cells(self._plan, band, slab.span), sums.values(band, slab.span))
                    write = self._write_words if slab.size == 4 else self._write_halves
                    write(slab, offset, values)
            fence_async_proxy(ptx)
            if staging.buffers == 2 and 0 < turn < len(staging.rounds) - 1:
                self.drain()  # so that one barrier both publishes this buffer and frees the other
            thread.sync_member()
            with ptx.when(thread.leader):
                for slab, offset, owned in placed:
                    with ptx.when(owned):
                        corner = [left + slab.column, top + slab.row]
                        at = corner[:: -1 if slab.transposed else 1] + ([tile.batch] if tile.batch else [])
                        self._maps[slab.map].store(Address(self._buffers, offset), at)
                commit_stores(ptx)

    def drain(self) -> None:
        """The leader waits until the stores that it has issued no longer need the buffers."""
        wait_for_store_reads(self._ptx, self._thread.leader)

    def _write_halves(self, slab: OutputSlab, offset: int, values: list[Reg]) -> None:
        """A stmatrix.x4 takes 16 columns, as four 8x8 blocks: upper, lower, upper, lower. Eight lanes address each."""
        ptx, lane, top = self._ptx, self._thread.lane, self._thread.warp * 16
        if slab.transposed:
            start = (lane // 16 * 8 + lane % 8) * slab.row_bytes + (top + (lane & 8)) * slab.size
            addresses = self._down(slab, offset, start, 16)
        else:
            addresses = self._across(slab, offset, (top + lane % 16) * slab.row_bytes + lane // 16 * 16)
        for first, at in zip(range(0, len(values), 8), addresses, strict=True):
            packed = pack(values[first : first + 8], self._plan.problem.out)
            ptx.emit(
                f"stmatrix.sync.aligned.m8n8.x{len(packed)}{'.trans' if slab.transposed else ''}.shared.b16",
                at,
                packed,
            )

    def _write_words(self, slab: OutputSlab, offset: int, values: list[Reg]) -> None:
        ptx, lane = self._ptx, self._thread.lane
        row, column = self._thread.warp * 16 + lane // 4, lane % 4 * 2
        if slab.transposed:
            for j, at in enumerate(self._down(slab, offset, column * slab.row_bytes + row * slab.size, 8)):
                for i, value in enumerate(values[4 * j : 4 * j + 4]):
                    store(ptx, "shared", at + i % 2 * slab.row_bytes + i // 2 * 8 * slab.size, [value])
            return
        for j, at in enumerate(self._across(slab, offset, row * slab.row_bytes + column * slab.size)):
            store(ptx, "shared", at, values[4 * j : 4 * j + 2])
            store(ptx, "shared", at + 8 * slab.row_bytes, values[4 * j + 2 : 4 * j + 4])

    def _across(self, slab: OutputSlab, offset: int, start: Reg) -> list[Address]:
        """A lane's address in each 32 bytes across the slab. Such steps lie in the bits that a swizzle flips."""
        first, steps = self._buffers + swizzled(start, slab.swizzle), range(0, slab.row_bytes, _STRIDE)
        return [
            Address(first ^ step, offset) if slab.swizzle else Address(first, offset + step) for step in steps
        ]

    def _down(self, slab: OutputSlab, offset: int, start: Reg, rows: int) -> list[Address]:
        """A lane's address in each so many `rows` down the slab. The swizzle repeats every eight."""
        first = self._buffers + swizzled(start, slab.swizzle)
        return [Address(first, offset + row * slab.row_bytes) for row in range(0, slab.columns, rows)]
