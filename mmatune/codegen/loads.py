"""The producer: TMA loads into the ring."""

from mmatune.codegen.builder import Address, Builder, Reg
from mmatune.codegen.hopper import Mbarrier, Tma
from mmatune.codegen.ring import Cursor, Ring
from mmatune.codegen.scheduler import Tile
from mmatune.isa.smem import OperandTile
from mmatune.plan import Plan


class Loader:
    """One thread runs this. TMA fills what lies outside a matrix with zeros, so nothing is masked."""

    def __init__(self, ptx: Builder, plan: Plan, ring: Ring, a: Tma, b: Tma) -> None:
        self._ptx, self._plan, self._ring, self._a, self._b = ptx, plan, ring, a, b
        self._cursor = Cursor(ring, producer=True)

    def load(self, tile: Tile) -> None:
        plan = self._plan
        with self._ptx.loop("load", 0, tile.k_steps) as step:
            slot = self._cursor.acquire()
            stage = Address(self._ring.data + slot.index * plan.stage_bytes)
            k = step * plan.config.tile[2]
            slot.full.arrive_expecting(plan.stage_bytes)
            _copy(self._a, plan.a, stage, tile.row, k, slot.full)
            _copy(self._b, plan.b, stage + plan.a.nbytes, tile.column, k, slot.full)


def _copy(tma: Tma, operand: OperandTile, to: Address, row: Reg, k: Reg, signal: Mbarrier) -> None:
    for box in operand.boxes():
        corner = [k + box.k, row + box.row]
        tma.load(to + box.offset, corner if operand.k_major else corner[::-1], signal)
