"""The ring of stages between the producer and the consumers.

Each slot has a `full` barrier, which the copies complete, and an `empty` one, on which every warp
arrives that reads what this CTA sends. A cursor's slot and phase run on from tile to tile.
"""

from mmatune.codegen.ptx.builder import Address, Builder, Reg
from mmatune.codegen.ptx.hopper import Mbarrier, in_peer
from mmatune.codegen.threads import Consumer, Cta
from mmatune.plan import TmaPlan
from mmatune.plan.tma import BARRIER_BYTES


class Ring:
    def __init__(self, ptx: Builder, plan: TmaPlan, shared: Reg) -> None:
        self.ptx, self.plan = ptx, plan
        self.stages = plan.config.stages
        self.data = shared + plan.ring_offset
        self.fulls = shared + plan.barriers_offset
        self.empties = self.fulls + self.stages * BARRIER_BYTES
        self.end = self.empties + self.stages * BARRIER_BYTES
        # A CTA exchanges data with those in its row and those in its column, itself included.
        self.partners = sum(plan.config.cluster) - 1

    def initialise(self, slot: Reg) -> None:
        self.barrier(self.fulls, slot).init(1)
        self.barrier(self.empties, slot).init(self.plan.team * self.plan.family.member_warps * self.partners)

    def barrier(self, first: Reg, slot: Reg) -> Mbarrier:
        return Mbarrier(self.ptx, Address(first + slot * BARRIER_BYTES))


class Cursor:
    """One role's place in the ring."""

    def __init__(self, ring: Ring, *, producer: bool) -> None:
        self._ring, self._barriers = ring, ring.empties if producer else ring.fulls
        self._slot = ring.ptx.variable(0)
        # On a fresh barrier a wait for parity 1 passes at once: every slot starts out empty.
        self._parity = ring.ptx.variable(int(producer))

    def acquire(self) -> Reg:
        """Wait until the next slot is this role's, and move past it."""
        slot = self._ring.ptx.variable(self._slot)
        self._ring.barrier(self._barriers, slot).wait(self._parity)
        following = self._slot + 1
        wraps = following.equals(self._ring.stages)
        self._slot.set(wraps.select(0, following))
        self._parity.set(self._parity ^ wraps.select(1, 0))
        return slot

    def skip(self, steps: Reg) -> None:
        """Move past slots that the other team reads."""
        ahead = self._slot + steps
        laps = ahead // self._ring.stages
        self._parity.set(self._parity ^ laps % 2)
        self._slot.set(ahead - laps * self._ring.stages)


class Releaser:
    """Hands a slot back to every CTA that fills it. In each warp, one lane speaks to each."""

    def __init__(self, ring: Ring, cta: Cta, thread: Consumer) -> None:
        self._ring, self._speaks, self._empties = ring, thread.lane < ring.partners, ring.empties
        if ring.partners > 1:
            (down, across), lane = ring.plan.config.cluster, thread.lane
            in_column = lane < down
            column = in_column.select(cta.column, (cta.column + lane + 1 - down) % across)
            self._empties = in_peer(ring.ptx, ring.empties, cta.rank(in_column.select(lane, cta.row), column))

    def release(self, slot: Reg, when: Reg | None = None) -> None:
        speaks = self._speaks & when if when else self._speaks
        self._ring.barrier(self._empties, slot).arrive(speaks, remote=self._ring.partners > 1)
