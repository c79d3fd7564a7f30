"""A's rows, read by index. TMA cannot, so two more producer warps copy them into the ring by cp.async."""

from mmatune.codegen.groups import gathered, rows_of_a
from mmatune.codegen.loads.ring import Cursor, Ring
from mmatune.codegen.ptx.builder import ALL_LANES, Address, Builder, Reg
from mmatune.codegen.ptx.hopper import swizzled
from mmatune.codegen.scheduler import Tile
from mmatune.isa.instructions import WARP
from mmatune.isa.warp_tile import BANK_LINE
from mmatune.plan.sources import CHUNK
from mmatune.plan.tma import GATHER_WARPS


class GatherLoader:
    """The warps take 32 rows in turn, in as many rounds as a row has lanes.

    Each of those lanes keeps the index for one round, and passes it to the others. A round's lane and address then
    differ from the first's by constants, which matters since the producer has few registers.
    """

    def __init__(self, ptx: Builder, ring: Ring, warp: Reg, lane: Reg) -> None:
        self._ptx, self._ring, self._plan = ptx, ring, (plan := ring.plan)
        self._operand, start = (plan.b, plan.a.nbytes) if plan.config.swap else (plan.a, 0)
        self._cursor, self._source = Cursor(ring, producer=True), plan.source("a")
        self._first, self._across = warp * WARP, self._operand.width // CHUNK
        self._row, self._byte = lane // self._across, lane % self._across * CHUNK
        self._kept = self._first + self._row + lane % self._across * (WARP // self._across)
        own = (self._first + self._row) * self._operand.width + self._byte
        self._start, self._own = ring.data + start, swizzled(own, self._operand.swizzle)

    def load(self, tile: Tile) -> None:
        ptx, plan, operand = self._ptx, self._plan, self._operand
        top = (tile.column if plan.config.swap else tile.row) + self._kept
        indices = {
            rows: gathered(top + rows, tile.rows_end) for rows in range(0, operand.rows, GATHER_WARPS * WARP)
        }
        byte = ptx.variable(self._byte + self._bytes(ptx.variable(tile.k)))
        with ptx.repeat("gather", tile.passes * plan.config.unroll):
            ptx.emit(".pragma", '"nounroll"')
            slot = self._cursor.acquire()
            with ptx.loop("slab", 0, operand.nbytes, operand.slab_bytes) as slab:
                ptx.emit(".pragma", '"nounroll"')
                self._copy_slab(self._start + slot.byte_offset + slab, byte, indices)
                byte.set(byte + operand.width)
            slot.arrive_after_copies()
        self._cursor.wait_for_return()

    def _bytes(self, k: Reg) -> Reg:
        return k // 2 if self._source.bits == 4 else k * self._operand.size

    def _copy_slab(self, to: Reg, byte: Reg, indices: dict[int, Reg]) -> None:
        ptx, operand, each = self._ptx, self._operand, WARP // self._across
        start, stride = ptx.pointer(self._source.tensor).advanced(byte, 1), ptx.parameter("a_stride")
        left, rows = self._bytes(ptx.parameter("k")) - byte, rows_of_a(ptx, self._plan)
        for before, index in indices.items():
            for first in range(0, min(WARP, operand.rows - before), each):
                segment = WARP - self._across << 8 | WARP - 1
                own = ptx.compute("b32", "shfl.sync.idx.b32", index, first // each, segment, ALL_LANES)
                is_whole = before + first + (GATHER_WARPS - 1) * WARP + each <= operand.rows
                flip = first * operand.width // BANK_LINE % self._across * CHUNK
                if self._source.ends_within(CHUNK):
                    limit = (own < rows).select(left.clamped(CHUNK), 0)
                else:
                    limit = ~((own < rows) & left.exceeds(0))
                ptx.emit(
                    "cp.async.cg.shared.global.L2::128B",
                    Address(to + (self._own ^ flip), (before + first) * operand.width),
                    Address(start.advanced(own, stride)),
                    CHUNK,
                    limit,
                    when=None if is_whole else self._first + self._row < operand.rows - before - first,
                )

    def finish(self) -> None:
        self._ptx.emit("cp.async.wait_all")
