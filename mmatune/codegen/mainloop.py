"""A consumer's main loop: wgmmas over the ring, with promotion into a second accumulator."""

from mmatune.codegen.builder import Builder, Reg, Value
from mmatune.codegen.hopper import Wgmma, wgmma_group, wgmma_wait
from mmatune.codegen.ring import Cursor, Ring, Slot
from mmatune.codegen.scheduler import Tile
from mmatune.codegen.threads import Consumer
from mmatune.isa.smem import DESCRIPTOR_ADDRESS_MASK, DESCRIPTOR_SHIFT, OperandTile
from mmatune.plan import Plan

# A warpgroup's part of the tile. Each list covers 64 rows, with four registers for every 8 columns.
Accumulator = list[list[Reg]]


class _Descriptors:
    """Descriptors of one warpgroup's rows of an operand. Only the low word ever changes."""

    def __init__(self, ptx: Builder, operand: OperandTile, address: Reg) -> None:
        self._ptx, self._operand = ptx, operand
        self._high, low = divmod(operand.descriptor, 2**32)
        self._low = (address & DESCRIPTOR_ADDRESS_MASK) >> DESCRIPTOR_SHIFT | low

    def in_stage(self, shift: Reg, rows: range, ks: range) -> dict[tuple[int, int], Reg]:
        low = self._low + shift
        return {
            (row, k): self._ptx.compute(
                "b64", "mov.b64", [low + (self._operand.offset(row, k) >> DESCRIPTOR_SHIFT), self._high]
            )
            for row in rows
            for k in ks
        }


class MainLoop:
    def __init__(self, ptx: Builder, plan: Plan, ring: Ring, thread: Consumer) -> None:
        self._ptx, self._plan, self._ring, self._thread = ptx, plan, ring, thread
        self._cursor = Cursor(ring, producer=False)
        problem, (rows, columns) = plan.problem, plan.part
        transposed = (not plan.a.k_major, not plan.b.k_major)
        self._mma = Wgmma(plan.config.instr, problem.a, problem.b, problem.acc, transposed)
        self._a = _Descriptors(ptx, plan.a, ring.data + thread.part_m * plan.a.offset(rows, 0))
        self._b = _Descriptors(
            ptx, plan.b, ring.data + plan.a.nbytes + thread.part_n * plan.b.offset(columns, 0)
        )

    def compute(self, tile: Tile) -> Accumulator:
        ptx, promote_k, tile_k = self._ptx, self._plan.config.promote_k, self._plan.config.tile[2]
        partial = self._accumulator()
        if promote_k is None:
            self._stream(partial, tile.k_steps)
            return partial

        total = self._accumulator()
        for register in _flat(total):
            register.set("0f00000000")
        if promote_k > tile_k:
            with ptx.loop("promotion", 0, tile.k_steps, promote_k // tile_k) as step:
                self._stream(partial, (tile.k_steps - step).at_most(promote_k // tile_k))
                self._promote(total, partial)
            return total

        with ptx.loop("step", 0, tile.k_steps):
            slot = self._cursor.acquire()
            for start in range(0, tile_k, promote_k):
                self._multiply(partial, slot, start, start + promote_k, accumulate=0)
                wgmma_wait(ptx, pending=0)
                if start + promote_k == tile_k:
                    slot.empty.arrive(self._thread.warp_leader)
                self._promote(total, partial)
        return total

    def _accumulator(self) -> Accumulator:
        return [
            [self._ptx.reg("f32") for _ in range(self._plan.part[1] // 2)]
            for _ in range(self._plan.repeats[0])
        ]

    def _stream(self, accumulator: Accumulator, steps: Reg) -> None:
        """Overwrite the accumulator with the product of the next `steps` stages."""
        ptx, leader = self._ptx, self._thread.warp_leader
        previous = ptx.variable(0)
        with ptx.loop("step", 0, steps) as step:
            slot = self._cursor.acquire()
            started = step > 0
            self._multiply(accumulator, slot, 0, self._plan.config.tile[2], accumulate=started)
            wgmma_wait(ptx, pending=1)
            # This step's group may still be reading its slot, so it is the last one that goes back.
            self._ring.slot(previous).empty.arrive(leader & started)
            previous.set(slot.index)
        wgmma_wait(ptx, pending=0)
        self._ring.slot(previous).empty.arrive(leader)

    def _multiply(
        self, accumulator: Accumulator, slot: Slot, start: int, stop: int, accumulate: Value
    ) -> None:
        """Issue one group of wgmmas, over the stage's k from `start` to `stop`."""
        (m, n, k), (rows, columns) = self._mma.shape, self._plan.part
        shift, ks = slot.index * (self._plan.stage_bytes >> DESCRIPTOR_SHIFT), range(start, stop, k)
        a = self._a.in_stage(shift, range(0, rows, m), ks)
        b = self._b.in_stage(shift, range(0, columns, n), ks)
        with wgmma_group(self._ptx):
            for depth in ks:
                for row in range(0, rows, m):
                    for column in range(0, columns, n):
                        d = accumulator[row // m][column // 2 : (column + n) // 2]
                        keep = accumulate if depth == start else 1
                        self._mma.issue(self._ptx, d, a[row, depth], b[column, depth], keep)

    def _promote(self, total: Accumulator, partial: Accumulator) -> None:
        for into, addend in zip(_flat(total), _flat(partial), strict=True):
            self._ptx.emit("add.rn.f32", into, into, addend)


def _flat(accumulator: Accumulator) -> list[Reg]:
    return [register for band in accumulator for register in band]
