"""Cluster launch control: there is a cluster for every unit of work, and those that run take over the others."""

from collections.abc import Iterator
from contextlib import contextmanager

from mmatune.codegen.ptx.blackwell import read_answer, try_cancel
from mmatune.codegen.ptx.builder import Address, Builder, Reg
from mmatune.codegen.ptx.hopper import Mbarrier, elect, fence_async_proxy, in_peer
from mmatune.codegen.scheduler import Scheduler, Tile
from mmatune.codegen.threads import Cta
from mmatune.isa.instructions import WARP
from mmatune.plan import Tcgen05Plan
from mmatune.plan.families.tcgen05 import ANSWER_BYTES, ANSWERS
from mmatune.plan.tma import BARRIER_BYTES

_SLOT_BYTES = ANSWER_BYTES + 2 * BARRIER_BYTES


class LaunchControl(Scheduler):
    """One thread of the cluster asks, and every thread that goes through the tiles reads each answer.

    Answers pass through a ring from `slots`. A slot's `full` barrier is each CTA's own, and its `empty` one
    is that of the CTA that asks.
    """

    def __init__(self, ptx: Builder, plan: Tcgen05Plan, cta: Cta, slots: Reg) -> None:
        super().__init__(ptx, plan, cta)
        self._readers = plan.tile_followers
        self._slots, self._is_shared = slots, plan.cluster_size > 1
        self._permits, self._asks = Mbarrier(ptx, Address(slots, ANSWERS * _SLOT_BYTES)), cta.tile.equals(0)

    def initialise(self) -> None:
        self._permits.init(1)
        for index in range(ANSWERS):
            slot = self._slots + index * _SLOT_BYTES
            self._full(slot).init(1)
            self._empty(slot).init(self._readers + 1)

    @contextmanager
    def tiles(self) -> Iterator[Tile]:
        first_cta = self._ptx.special("%ctaid.x")
        with self._answers(first_cta, self._ptx.variable(0)):
            yield self._whole(first_cta // self._plan.cluster_size)

    def loads_begin(self) -> None:
        """Allow one request, as a tile's loads begin. Unchecked, early clusters would take more than their share."""
        self._permits.arrive(self._asks)

    def serve(self, warp: Reg) -> None:
        ptx = self._ptx
        with ptx.when(warp.equals(self._plan.threads // WARP - 1) & self._asks), ptx.when(elect(ptx)):
            self._ask()

    def _ask(self) -> None:
        """For one thread of the cluster's first CTA. It stops at the first refusal, as the ISA demands."""
        ptx = self._ptx
        count = ptx.variable(0)
        with self._answers(ptx.variable(0), count) as (slot, parity):
            self._permits.wait(count % 2)
            self._empty(slot).wait(parity ^ 1)
            for rank in range(self._plan.cluster_size):
                theirs = in_peer(ptx, slot, rank) if self._is_shared else slot
                self._full(theirs).arrive_expecting(ANSWER_BYTES, remote=self._is_shared)
            try_cancel(ptx, Address(slot), self._full(slot), for_all=self._is_shared)
        for ahead in range(ANSWERS * self._is_shared):  # the CTA stays until its peers' last arrivals are in
            slot, parity = self._place(count + ahead)
            self._empty(slot).wait(parity ^ 1)

    @contextmanager
    def _answers(self, first_cta: Reg, count: Reg) -> Iterator[tuple[Reg, Reg]]:
        """The block runs before each answer is read, with that answer's slot and phase."""
        ptx, top = self._ptx, self._ptx.label("unit")
        ptx.place(top)
        slot, parity = self._place(count)
        yield slot, parity
        self._full(slot).wait(parity)
        granted = read_answer(ptx, Address(slot), first_cta)
        fence_async_proxy(ptx)  # the next answer is written over what has just been read
        self._empty(in_peer(ptx, slot, 0) if self._is_shared else slot).arrive(None, remote=self._is_shared)
        count.set(count + 1)
        ptx.emit("bra", top, when=granted)

    def _place(self, count: Reg) -> tuple[Reg, Reg]:
        return self._slots + count % ANSWERS * _SLOT_BYTES, count // ANSWERS % 2

    def _full(self, slot: Reg) -> Mbarrier:
        return Mbarrier(self._ptx, Address(slot, ANSWER_BYTES))

    def _empty(self, slot: Reg) -> Mbarrier:
        return Mbarrier(self._ptx, Address(slot, ANSWER_BYTES + BARRIER_BYTES))
