"""The ring of stages between the producer and the consumers.

Each slot has a `full` barrier, which the copies complete, and an `empty` one, on which every
consumer warp arrives. A cursor's slot and phase run on from tile to tile.
"""

from dataclasses import dataclass

from mmatune.codegen.builder import Address, Builder, Reg
from mmatune.codegen.hopper import Mbarrier
from mmatune.isa.instructions import WARPGROUP_WARPS
from mmatune.plan import BARRIER_BYTES, Plan


@dataclass(frozen=True)
class Slot:
    index: Reg
    full: Mbarrier
    empty: Mbarrier


class Ring:
    def __init__(self, ptx: Builder, plan: Plan, shared: Reg) -> None:
        self.ptx, self.plan = ptx, plan
        self.stages = plan.config.stages
        self.data = shared + plan.ring_offset
        self._barriers = self.data + self.stages * plan.stage_bytes

    def _pair(self, address: Address) -> tuple[Mbarrier, Mbarrier]:
        return Mbarrier(self.ptx, address), Mbarrier(self.ptx, address + self.stages * BARRIER_BYTES)

    def initialise(self) -> None:
        """One thread runs this, ahead of a barrier."""
        for stage in range(self.stages):
            full, empty = self._pair(Address(self._barriers, stage * BARRIER_BYTES))
            full.init(1)
            empty.init(self.plan.consumers * WARPGROUP_WARPS)
        self.ptx.emit("fence.mbarrier_init.release.cluster")

    def slot(self, index: Reg) -> Slot:
        return Slot(index, *self._pair(Address(self._barriers + index * BARRIER_BYTES)))


class Cursor:
    """One role's place in the ring."""

    def __init__(self, ring: Ring, *, producer: bool) -> None:
        self._ring, self._producer = ring, producer
        self._index = ring.ptx.variable(0)
        # On a fresh barrier a wait for parity 1 passes at once: every slot starts out empty.
        self._parity = ring.ptx.variable(int(producer))

    def acquire(self) -> Slot:
        """Wait until the next slot is this role's, and move past it."""
        slot = self._ring.slot(self._ring.ptx.variable(self._index))
        (slot.empty if self._producer else slot.full).wait(self._parity)
        following = self._index + 1
        wraps = following.equals(self._ring.stages)
        self._index.set(wraps.select(0, following))
        self._parity.set(self._parity ^ wraps.select(1, 0))
        return slot
