"""Adding up the splits of K. They are always added in the order of k, so every launch gives the same bits.

Partial sums are as wide as promotion's totals, and stay in the accumulator's own order: a thread reads
back only the places that the same thread of another CTA wrote, up to 16 bytes at a time.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import gcd

from mmatune.codegen.accumulator import Accumulator
from mmatune.codegen.ptx.builder import Address, Builder, Reg
from mmatune.codegen.ptx.hopper import Mbarrier, in_peer, uniform
from mmatune.codegen.ptx.numbers import add_into, clear, load_into, store
from mmatune.codegen.scheduler import Tile
from mmatune.codegen.threads import Consumer, Cta
from mmatune.isa.types import TYPES
from mmatune.plan import Plan, TmaPlan
from mmatune.plan.base import SLOT_HEADER_BYTES
from mmatune.plan.staging import OutputSlab
from mmatune.plan.tma import BARRIER_BYTES

_VECTOR_BYTES = 16


class Reduction:
    """The kind for a K that is not split: the tile is complete, and all of it is this CTA's to store."""

    def __init__(self, ptx: Builder, plan: Plan, cta: Cta, thread: Consumer, rows: Reg) -> None:
        self._ptx, self._plan, self._cta, self._thread, self._rows = ptx, plan, cta, thread, rows
        self._size = TYPES[plan.sum_type].size
        self._per_band = plan.part[1] * plan.band_rows[0] // plan.member_threads
        self._vector = gcd(self._per_band, _VECTOR_BYTES // self._size)

    @contextmanager
    def completed(self, tile: Tile, sums: Accumulator) -> Iterator[Accumulator]:
        """Run the block in the members that have whole sums to store, with those sums."""
        yield sums

    def owns(self, slab: OutputSlab) -> Reg | None:
        return None

    def finish(self) -> None:
        """Emitted before the consumer leaves."""

    def _in_range(self, tile: Tile, band: int) -> Reg:
        """With a small M most warps hold no row of the output, and have nothing to add."""
        return self._thread.corner(tile)[0] + band * self._plan.band_rows[0] < self._rows

    def _vectors(
        self, base: Address, band: int, registers: Sequence[Reg], first: int = 0
    ) -> list[tuple[Address, Sequence[Reg]]]:
        before, each = band * self._per_band + first, self._plan.member_threads * self._size
        return [
            (base + (before + i) * each, registers[i : i + self._vector])
            for i in range(0, len(registers), self._vector)
        ]

    def _write(self, space: str, base: Address, tile: Tile, sums: Accumulator) -> None:
        for band, registers in enumerate(sums.bands):
            with self._ptx.when(self._in_range(tile, band)):
                for address, vector in self._vectors(base, band, registers):
                    store(self._ptx, space, address, vector)

    def _add(self, space: str, vectors: list[tuple[Address, Sequence[Reg]]]) -> None:
        for address, totals in vectors:
            partials = [self._ptx.reg(total.kind) for total in totals]
            load_into(self._ptx, space, address, partials)
            add_into(self._ptx, totals, partials)


class ThroughWorkspace(Reduction):
    """Each sharer writes its slot and counts itself in. The last to do so adds all the slots.

    Nobody waits, so the CTAs need not be resident together. The counter wraps to zero at the last.
    """

    @contextmanager
    def completed(self, tile: Tile, sums: Accumulator) -> Iterator[Accumulator]:
        ptx, thread, sharing = self._ptx, self._thread, tile.sharing
        assert sharing
        sums = sums.widened()
        complete = ptx.variable(1, "pred")
        with ptx.when(sharing.count > 1 if isinstance(sharing.count, Reg) else None, "unshared"):
            self._write("global.cg", self._sums(sharing.own), tile, sums)
            thread.sync_member()
            earlier, others = ptx.variable(0), sharing.count - 1
            counter = Address(self._slot(sharing.first, 0))
            ptx.emit("atom.acq_rel.gpu.global.inc.u32", earlier, counter, others, when=thread.leader)
            # Without the shuffle, ptxas takes the tile loop to diverge, and keeps no descriptor in a uniform register.
            complete.set(uniform(ptx, thread.any_in_member(earlier.equals(others)).select(1, 0)) > 0)
            for band, registers in enumerate(sums.bands):
                with ptx.when(complete & self._in_range(tile, band)):
                    clear(registers)
                    with ptx.loop("split", sharing.first, sharing.first + sharing.count) as slot:
                        self._add("global.cg", self._vectors(self._sums(slot), band, registers))
        with ptx.when(complete, "incomplete"):
            yield sums

    def _slot(self, slot: Reg, offset: Reg | int) -> Reg:
        plan, ptx = self._plan, self._ptx
        place = (slot * plan.multicast + self._cta.tile) * plan.team + self._thread.member
        start = ptx.pointer("workspace").advanced(place, plan.slot_bytes)
        return start.advanced(offset, 1) if isinstance(offset, Reg) else start

    def _sums(self, slot: Reg) -> Address:
        return Address(self._slot(slot, self._thread.index * (self._vector * self._size)), SLOT_HEADER_BYTES)


class ThroughCluster(Reduction):
    """Each split puts its sums in its own shared memory. The slabs of the output are dealt out among them.

    A warpgroup has a `ready` and a `free` barrier, on each of which its twins in all the splits arrive.
    """

    @staticmethod
    def initialise(ptx: Builder, plan: Plan, barriers: Reg) -> None:
        for index in range(2 * plan.consumers):
            Mbarrier(ptx, Address(barriers, index * BARRIER_BYTES)).init(plan.cluster_splits)

    def __init__(
        self, ptx: Builder, plan: TmaPlan, cta: Cta, thread: Consumer, rows: Reg, shared: Reg, barriers: Reg
    ) -> None:
        super().__init__(ptx, plan, cta, thread, rows)
        self._slabs = plan.staging.slabs
        self._sums = (
            shared + plan.partials_offset + thread.group * plan.part_bytes + thread.index * _VECTOR_BYTES
        )
        self._ready = barriers + thread.group * (2 * BARRIER_BYTES)
        self._free = self._ready + BARRIER_BYTES
        self._parity = ptx.variable(0)

    def owns(self, slab: OutputSlab) -> Reg:
        slabs = self._slabs
        return ((self._thread.member * len(slabs) + slabs.index(slab)) % self._plan.cluster_splits).equals(
            self._cta.split
        )

    @contextmanager
    def completed(self, tile: Tile, sums: Accumulator) -> Iterator[Accumulator]:
        ptx, plan = self._ptx, self._plan
        sums = sums.widened()
        self.finish()
        self._write("shared", Address(self._sums), tile, sums)
        self._tell_every_split(self._ready)
        Mbarrier(ptx, Address(self._ready), "cluster").wait(self._parity)
        for slab in self._slabs:
            band = slab.row // plan.band_rows[0]
            registers = sums.registers(band, slab.span)
            with ptx.when(self.owns(slab) & self._in_range(tile, band)):
                clear(registers)
                with ptx.loop("split", self._cta.tile, plan.cluster_size, plan.multicast) as rank:
                    theirs = Address(in_peer(ptx, self._sums, rank))
                    self._add("shared::cluster", self._vectors(theirs, band, registers, slab.registers.start))
        yield sums
        # A release across the cluster is a device-wide fence, so this one goes after the stores are issued.
        self._tell_every_split(self._free)
        self._parity.set(self._parity ^ 1)

    def finish(self) -> None:
        """Wait until every split has read the last sums. The first such wait passes at once."""
        Mbarrier(self._ptx, Address(self._free), "cluster").wait(self._parity ^ 1)

    def _tell_every_split(self, barrier: Reg) -> None:
        thread, splits = self._thread, self._plan.cluster_splits
        thread.sync_member()
        theirs = in_peer(self._ptx, barrier, thread.index % splits * self._plan.multicast + self._cta.tile)
        Mbarrier(self._ptx, Address(theirs), "cluster").arrive(thread.index < splits, remote=True)
