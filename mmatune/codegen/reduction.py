"""Adding up the splits of K. They are always added in the order of k, so every launch gives the same bits.

Partial sums stay in f32 and in the accumulator's own order: a thread reads back only the places that the
same thread of another CTA wrote, 16 bytes at a time.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mmatune.codegen.builder import Address, Builder, Reg
from mmatune.codegen.hopper import Mbarrier, in_peer, uniform
from mmatune.codegen.mainloop import Accumulator, add_into, clear
from mmatune.codegen.scheduler import Tile
from mmatune.codegen.threads import Consumer, Cta
from mmatune.isa.instructions import WARPGROUP, WGMMA_M
from mmatune.plan import BARRIER_BYTES, PARTIAL_SIZE, SLOT_HEADER_BYTES, Plan
from mmatune.plan.staging import OutputSlab

_VECTOR = 4
_VECTOR_BYTES = _VECTOR * PARTIAL_SIZE


class Reduction:
    """The kind for a K that is not split: the tile is complete, and all of it is this CTA's to store."""

    def __init__(self, ptx: Builder, plan: Plan, cta: Cta, thread: Consumer, rows: Reg) -> None:
        self._ptx, self._plan, self._cta, self._thread, self._rows = ptx, plan, cta, thread, rows

    @contextmanager
    def completed(self, tile: Tile, accumulator: Accumulator) -> Iterator[None]:
        """Run the block in the warpgroups that have whole sums to store."""
        yield

    def owns(self, slab: OutputSlab) -> Reg | None:
        return None

    def finish(self) -> None:
        """Emitted before the consumer leaves."""

    def _in_range(self, tile: Tile, band: int) -> Reg:
        """With a small M most warps hold no row of the output, and have nothing to add."""
        top = tile.row + self._thread.part_m * self._plan.part[0]
        return top + self._thread.warp * 16 + band * WGMMA_M < self._rows

    def _vectors(
        self, base: Address, band: int, registers: Sequence[Reg], first: int = 0
    ) -> list[tuple[Address, Sequence[Reg]]]:
        before = band * self._plan.part[1] // 2 + first
        return [
            (base + (before + i) * WARPGROUP * PARTIAL_SIZE, registers[i : i + _VECTOR])
            for i in range(0, len(registers), _VECTOR)
        ]

    def _write(self, opcode: str, base: Address, tile: Tile, accumulator: Accumulator) -> None:
        for band, registers in enumerate(accumulator):
            with self._ptx.when(self._in_range(tile, band)):
                for address, vector in self._vectors(base, band, registers):
                    self._ptx.emit(opcode, address, vector)

    def _add(self, opcode: str, vectors: list[tuple[Address, Sequence[Reg]]]) -> None:
        for address, totals in vectors:
            partials = [self._ptx.reg("f32") for _ in totals]
            self._ptx.emit(opcode, partials, address)
            add_into(self._ptx, totals, partials)


class ThroughWorkspace(Reduction):
    """Each sharer writes its slot and counts itself in. The last to do so adds all the slots.

    Nobody waits, so the CTAs need not be resident together. The counter wraps to zero at the last.
    """

    @contextmanager
    def completed(self, tile: Tile, accumulator: Accumulator) -> Iterator[None]:
        ptx, thread, sharing = self._ptx, self._thread, tile.sharing
        assert sharing
        complete = ptx.variable(1, "pred")
        with ptx.when(sharing.count > 1 if isinstance(sharing.count, Reg) else None, "unshared"):
            self._write("st.global.cg.v4.f32", self._sums(sharing.own), tile, accumulator)
            thread.sync_warpgroup()
            earlier, others = ptx.variable(0), sharing.count - 1
            counter = Address(self._slot(sharing.first, 0))
            ptx.emit(
                "atom.acq_rel.gpu.global.inc.u32", earlier, counter, others, when=thread.warpgroup_leader
            )
            # Without the shuffle, ptxas takes the tile loop to diverge, and keeps no descriptor in a uniform register.
            complete.set(uniform(ptx, thread.any_in_warpgroup(earlier.equals(others)).select(1, 0)) > 0)
            for band, registers in enumerate(accumulator):
                with ptx.when(complete & self._in_range(tile, band)):
                    clear(registers)
                    with ptx.loop("split", sharing.first, sharing.first + sharing.count) as slot:
                        self._add("ld.global.cg.v4.f32", self._vectors(self._sums(slot), band, registers))
        with ptx.when(complete, "incomplete"):
            yield

    def _slot(self, slot: Reg, offset: Reg | int) -> Reg:
        plan, ptx = self._plan, self._ptx
        place = (slot * plan.multicast + self._cta.tile) * plan.team + self._thread.member
        workspace = ptx.compute(
            "b64", "cvta.to.global.u64", ptx.compute("b64", "ld.param.u64", "[param_workspace]")
        )
        start = ptx.compute("b64", "mad.wide.u32", place, plan.slot_bytes, workspace)
        return ptx.compute("b64", "mad.wide.u32", offset, 1, start) if isinstance(offset, Reg) else start

    def _sums(self, slot: Reg) -> Address:
        return Address(self._slot(slot, self._thread.index * _VECTOR_BYTES), SLOT_HEADER_BYTES)


class ThroughCluster(Reduction):
    """Each split puts its sums in its own shared memory. The slabs of the output are dealt out among them.

    A warpgroup has a `ready` and a `free` barrier, on each of which its twins in all the splits arrive.
    """

    @staticmethod
    def initialise(ptx: Builder, plan: Plan, barriers: Reg) -> None:
        for index in range(2 * plan.consumers):
            Mbarrier(ptx, Address(barriers, index * BARRIER_BYTES)).init(plan.cluster_splits)

    def __init__(
        self, ptx: Builder, plan: Plan, cta: Cta, thread: Consumer, rows: Reg, shared: Reg, barriers: Reg
    ) -> None:
        super().__init__(ptx, plan, cta, thread, rows)
        self._sums = (
            shared + plan.partials_offset + thread.warpgroup * plan.part_bytes + thread.index * _VECTOR_BYTES
        )
        self._ready = barriers + thread.warpgroup * (2 * BARRIER_BYTES)
        self._free = self._ready + BARRIER_BYTES
        self._parity = ptx.variable(0)

    def owns(self, slab: OutputSlab) -> Reg:
        slabs = self._plan.staging.slabs
        return ((self._thread.member * len(slabs) + slabs.index(slab)) % self._plan.cluster_splits).equals(
            self._cta.split
        )

    @contextmanager
    def completed(self, tile: Tile, accumulator: Accumulator) -> Iterator[None]:
        ptx, plan = self._ptx, self._plan
        self.finish()
        self._write("st.shared.v4.f32", Address(self._sums), tile, accumulator)
        self._tell_every_split(self._ready)
        Mbarrier(ptx, Address(self._ready), "cluster").wait(self._parity)
        for slab in plan.staging.slabs:
            band = slab.row // WGMMA_M
            registers = accumulator[band][slab.registers]
            with ptx.when(self.owns(slab) & self._in_range(tile, band)):
                clear(registers)
                with ptx.loop("split", self._cta.tile, plan.cluster_size, plan.multicast) as rank:
                    theirs = Address(in_peer(ptx, self._sums, rank))
                    self._add(
                        "ld.shared::cluster.v4.f32",
                        self._vectors(theirs, band, registers, slab.registers.start),
                    )
        yield
        # A release across the cluster is a device-wide fence, so this one goes after the stores are issued.
        self._tell_every_split(self._free)
        self._parity.set(self._parity ^ 1)

    def finish(self) -> None:
        """Wait until every split has read the last sums. The first such wait passes at once."""
        Mbarrier(self._ptx, Address(self._free), "cluster").wait(self._parity ^ 1)

    def _tell_every_split(self, barrier: Reg) -> None:
        thread, splits = self._thread, self._plan.cluster_splits
        thread.sync_warpgroup()
        theirs = in_peer(self._ptx, barrier, thread.index % splits * self._plan.multicast + self._cta.tile)
        Mbarrier(self._ptx, Address(theirs), "cluster").arrive(thread.index < splits, remote=True)
