"""The epilogue: accumulators go through shared memory and out by TMA, which drops what is out of range.

In a wgmma accumulator, lane L of warp w holds, of every 8 columns, columns 2 * (L % 4) and the next,
first of row 16 * w + L // 4 and then of the row 8 below it.
"""

from collections.abc import Mapping

from mmatune.codegen.builder import Address, Builder, Reg
from mmatune.codegen.hopper import Tma, commit_stores, fence_async_proxy, wait_for_store_reads
from mmatune.codegen.mainloop import Accumulator
from mmatune.codegen.scheduler import Tile
from mmatune.codegen.threads import Consumer
from mmatune.isa.instructions import WGMMA_M
from mmatune.plan import OutputSlab, Plan

_STRIDE = 32  # bytes of a row that one stmatrix.x4, or one pair of f32 stores, covers


class Epilogue:
    """The last stores of a tile are left in flight under the next tile's main loop."""

    def __init__(
        self, ptx: Builder, plan: Plan, shared: Reg, maps: Mapping[str, Tma], thread: Consumer
    ) -> None:
        self._ptx, self._plan, self._maps, self._thread = ptx, plan, maps, thread
        self._buffers = shared + thread.warpgroup * plan.staging.nbytes

    def store(self, tile: Tile, accumulator: Accumulator) -> None:
        ptx, thread, staging = self._ptx, self._thread, self._plan.staging
        top = tile.row + thread.part_m * self._plan.part[0]
        left = tile.column + thread.part_n * self._plan.part[1]
        for turn, slabs in enumerate(staging.rounds):
            first = turn % staging.buffers * staging.buffer_bytes
            placed = [(slab, first + i * staging.slab_bytes) for i, slab in enumerate(slabs)]
            if turn == 0 or staging.buffers == 1:
                self.drain()
                thread.sync_warpgroup()
            for slab, offset in placed:
                self._write(slab, offset, accumulator)
            fence_async_proxy(ptx)
            if staging.buffers == 2 and 0 < turn < len(staging.rounds) - 1:
                self.drain()  # so that one barrier both publishes this buffer and frees the other
            thread.sync_warpgroup()
            with ptx.when(thread.warpgroup_leader):
                for slab, offset in placed:
                    self._maps[slab.map].store(
                        Address(self._buffers, offset), [left + slab.column, top + slab.row]
                    )
                commit_stores(ptx)

    def drain(self) -> None:
        """The leader waits until the stores that it has issued no longer need the buffers."""
        wait_for_store_reads(self._ptx, self._thread.warpgroup_leader)

    def _write(self, slab: OutputSlab, offset: int, accumulator: Accumulator) -> None:
        ptx, lane, out = self._ptx, self._thread.lane, self._plan.problem.out
        values = accumulator[slab.row // WGMMA_M][slab.column // 2 : (slab.column + slab.columns) // 2]
        pairs = [values[i : i + 2] for i in range(0, len(values), 2)]
        if out == "f32":
            for j, at in enumerate(self._addresses(slab, offset, lane // 4, lane % 4 * 8)):
                ptx.emit("st.shared.v2.f32", at, pairs[2 * j])
                ptx.emit("st.shared.v2.f32", at + 8 * slab.row_bytes, pairs[2 * j + 1])
            return
        for j, at in enumerate(self._addresses(slab, offset, lane % 16, lane // 16 * 16)):
            # cvt puts its first operand in the high half.
            packed = [
                ptx.compute("b32", f"cvt.rn.{out}x2.f32", high, low) for low, high in pairs[4 * j : 4 * j + 4]
            ]
            ptx.emit(f"stmatrix.sync.aligned.m8n8.x{len(packed)}.shared.b16", at, packed)

    def _addresses(self, slab: OutputSlab, offset: int, row: Reg, byte: Reg) -> list[Address]:
        """A lane's address in each 32 bytes across the slab, given its row and byte within the warp's."""
        start = (self._thread.warp * 16 + row) * slab.row_bytes + byte
        steps = range(0, slab.row_bytes, _STRIDE)
        if not slab.swizzle:
            return [Address(self._buffers + start, offset + step) for step in steps]
        # The swizzle flips bits 4 and up by bits 7 and up. Steps lie within those low bits too.
        swizzled = self._buffers + (start ^ ((start >> 7) % (slab.swizzle // 16) << 4))
        return [Address(swizzled ^ step, offset) for step in steps]
