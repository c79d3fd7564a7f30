"""Race detection: the last write to each byte of a memory, and the reads since."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from mmatune.verify.emulator.findings import KernelFaultError
from mmatune.verify.emulator.lanes import WARP, WIDTH
from mmatune.verify.emulator.storage.memory import Array, sparse_zeros
from mmatune.verify.emulator.sync.clocks import AGENT_MASK, CLUSTER_MASK, CLUSTER_SHIFT, STRONG, Clocks, Plane

Warn = Callable[[str, str], None]  # takes a kind and a message

_COARSEST = 16
_WHICH_WARP = STRONG - WARP  # the bits of an event that give the cluster, the plane and the warp
_TOO_LARGE_TO_REFINE = 2**22

# For each plane: what an event on it is, and what would have ordered it.
_WORDS = {
    Plane.EXECUTED: ("read", "no barrier orders the two"),
    Plane.STORED: ("write", "no barrier, or release and acquire, orders the two"),
    Plane.COPIED: ("cp.async", "it may not be complete: wait for its group, then pass a barrier"),
    Plane.BULK_READ: ("bulk store", "it may still be reading: wait for its group, then pass a barrier"),
    Plane.BULK_WRITTEN: ("bulk store", "it may not be complete: wait for its group, without .read"),
    Plane.WGMMA: ("wgmma", "it may still be reading: no wgmma.wait_group for it is ordered before this"),
    Plane.TENSOR: (
        "tcgen05.mma or tcgen05.cp",
        "it may still be reading: no wait for a tcgen05.commit of its thread is ordered before this",
    ),
    Plane.MBARRIER: ("asynchronous copy", "it may not be complete: its mbarrier phase was not waited for"),
}


@dataclass(slots=True)
class Access:
    """One instruction's reads or writes. `lanes` and `events` have an entry for each address, or one.

    With `jointly`, every one of `lanes` needs every address to be ready. `phases` numbers the addresses
    that shared memory serves together, where that does not follow from their lanes.
    """

    clocks: Clocks
    lanes: Array
    events: Array
    verb: str
    async_proxy: bool = False
    jointly: bool = False
    past_l1: bool = False
    non_coherent: bool = False
    phases: Array | None = None

    def only(self, chosen: Array) -> "Access":
        lanes, events = (v if len(v) == 1 else v[chosen] for v in (self.lanes, self.events))
        phases = None if self.phases is None else self.phases[chosen]
        return replace(self, lanes=lanes, events=events, phases=phases)


class Shadow:
    """Events for cells of a memory. A cell shrinks from 16 bytes when a narrower access comes.

    Shared memory keeps the last read of every warp. Global memory keeps those of the last two.
    """

    def __init__(self, nbytes: int, place: Callable[[int], str], warn: Warn, *, shared: bool) -> None:
        self._place, self._warn, self._is_shared = place, warn, shared
        self._cell = 1 if nbytes > _TOO_LARGE_TO_REFINE else _COARSEST
        self._writes = sparse_zeros(nbytes // self._cell, np.int64)
        self._rivals: Array | None = None  # the last atomic write that the last write is not ordered after
        self._reads: dict[int, Array] = {}

    def read(self, access: Access, offsets: Array, width: int) -> None:
        cells, rows = self._fit(width), offsets // width
        writes = self._writes.reshape(-1, cells)[rows]
        if writes.any():
            if access.jointly:
                events, first = np.unique(writes, return_index=True)
                self._check_writes(access, events[None], offsets[first // cells][None])
            else:
                self._check_writes(access, writes, offsets[:, None])
            if access.non_coherent:
                pair = self._pair(access, "follows", *_first(writes != 0, writes, offsets[:, None]))
                raise KernelFaultError("non-coherent", f"{pair}, and a non-coherent read may not see it")
        if self._rivals is not None and not access.jointly:
            self._check(access, self._rivals.reshape(-1, cells)[rows], offsets[:, None])
        agents = access.events & AGENT_MASK
        key, warps = (int(agents[0]) // WIDTH, WIDTH // WARP) if self._is_shared else (0, 1)
        reads = self._table(key, warps).reshape(warps, -1, cells)
        if not self._is_shared and (last := reads[0, rows]).any():
            at, cell = np.nonzero((last != 0) & ((last ^ access.events[:, None]) & _WHICH_WARP != 0))
            self._table(1, 1).reshape(-1, cells)[rows[at], cell] = last[at, cell]
        reads[agents // WARP % warps, rows] = access.events[:, None]

    def _table(self, key: int, warps: int) -> Array:
        if key not in self._reads:
            self._reads[key] = sparse_zeros(warps * self._writes.size, np.int64).reshape(warps, -1)
        return self._reads[key]

    def write(self, access: Access, offsets: Array, width: int, unchanged: Array | None) -> None:
        """`unchanged` marks stores of what was there. Compilers let several threads store one value."""
        cells, rows = self._fit(width), offsets // width
        table = self._writes.reshape(-1, cells)
        writes = table[rows]
        if writes.any():
            self._keep_rivals(access, offsets, rows, writes)
            if unchanged is not None:
                planes = (writes & AGENT_MASK) // access.clocks.agents.threads
                plain = (planes == Plane.STORED) | (planes == Plane.BULK_WRITTEN)
                writes = np.where(unchanged[:, None] & plain, 0, writes)
            self._check(access, writes, offsets[:, None])
        for by_warp in self._reads.values():
            for reads in by_warp.reshape(len(by_warp), -1, cells):
                if (events := reads[rows]).any():
                    self._check(access, events, offsets[:, None])
                    if access.async_proxy and self._is_shared:
                        self._check_loads_are_over(access, events, offsets[:, None])
                    reads[rows] = 0
        table[rows] = access.events[:, None]

    def _check_loads_are_over(self, access: Access, events: Array, offsets: Array) -> None:
        """A copy can overtake a load that only an mbarrier orders."""
        threads = access.clocks.agents.threads
        if not (loads := (events != 0) & (events & AGENT_MASK < threads)).any():
            return
        is_over = access.clocks.knows(access.lanes, np.where(loads, events + Plane.LOADED * threads, 0))
        if not is_over.all():
            pair = self._pair(access, "follows", *_first(~is_over, events, offsets))
            self._warn("weak-ordering", f"{pair} with no fence.proxy.async between")

    def _keep_rivals(self, access: Access, offsets: Array, rows: Array, writes: Array) -> None:
        """Atomics need no order among themselves, but a plain access must come after more than the last."""
        strong = access.events[0] & STRONG
        if self._rivals is None:
            if not strong:
                return
            self._rivals = sparse_zeros(self._writes.size, np.int64)
        rivals = self._rivals.reshape(-1, writes.shape[1])
        self._check(access, rivals[rows], offsets[:, None])
        rivals[rows] = (
            np.where(access.clocks.knows(access.lanes, writes), rivals[rows], writes) if strong else 0
        )

    def _fit(self, width: int) -> int:
        if width < self._cell:
            factor, self._cell = self._cell // width, width
            self._writes = np.repeat(self._writes, factor)
            self._rivals = None if self._rivals is None else np.repeat(self._rivals, factor)
            self._reads = {key: _refine(reads, factor) for key, reads in self._reads.items()}
        return width // self._cell

    def _check(self, access: Access, events: Array, offsets: Array) -> None:
        clocks, agents = access.clocks, access.clocks.agents
        if access.events[0] & STRONG:
            events = np.where(events & STRONG, 0, events)
        if not (acquired := clocks.knows(access.lanes, events, past_l1=access.past_l1, lenient=False)).all():
            known = clocks.knows(access.lanes, events) if access.past_l1 else acquired
            if not known.all():
                event, offset = _first(~known, events, offsets)
                why = _WORDS[agents.plane_of(event)][1]
                raise KernelFaultError("race", f"{self._pair(access, 'races with', event, offset)}; {why}")
            pair = self._pair(access, "follows", *_first(~acquired, events, offsets))
            self._warn("weak-ordering", f"{pair} with no acquire at .gpu scope, and relies on bypassing L1")
        if agents.threads > agents.threads_per_cta:
            self._check_scope(access, events, offsets)

    def _check_scope(self, access: Access, events: Array, offsets: Array) -> None:
        """A copy may follow a peer's reads at the CTA's scope, which is how CUTLASS refills a stage."""
        agents = access.clocks.agents
        planes, threads = np.divmod(events & AGENT_MASK, agents.threads)
        chosen = (planes == Plane.STORED) | ((planes == Plane.EXECUTED) & (not access.async_proxy))
        if not chosen.any():
            return
        chosen &= threads // agents.threads_per_cta != access.clocks.thread[0] // agents.threads_per_cta
        chosen &= (events != 0) & (events >> CLUSTER_SHIFT & CLUSTER_MASK == agents.cluster)
        wide = np.where(chosen, events + (Plane.CLUSTER - planes) * agents.threads, 0)
        if chosen.any() and not (known := access.clocks.knows(access.lanes, wide)).all():
            pair = self._pair(access, "follows", *_first(~known, events, offsets))
            self._warn(
                "weak-ordering", f"{pair}, but the release or the acquire between lacks .cluster scope"
            )

    def _pair(self, access: Access, relation: str, event: int, offset: int) -> str:
        agents = access.clocks.agents
        return (
            f"this {access.verb} of {self._place(offset)} {relation} the {_WORDS[agents.plane_of(event)][0]} "
            f"at line {agents.line_of(event)}{agents.owner(event)}"
        )

    def _check_writes(self, access: Access, events: Array, offsets: Array) -> None:
        self._check(access, events, offsets)
        if not access.async_proxy or not self._is_shared:
            return
        agents = access.clocks.agents
        planes = (events & AGENT_MASK) // agents.threads
        local = events >> CLUSTER_SHIFT & CLUSTER_MASK == agents.cluster
        for plane in (Plane.STORED, Plane.COPIED):
            if not (chosen := (planes == plane) & local).any():
                continue
            fenced = access.clocks.knows(access.lanes, np.where(chosen, events + agents.threads, 0))
            if not fenced.all():
                relation = "needs a fence.proxy.async after"
                message = self._pair(access, relation, *_first(~fenced, events, offsets))
                if plane is Plane.STORED:
                    raise KernelFaultError("proxy-fence", message)
                self._warn("cp-async-proxy-fence", message)


def _refine(reads: Array, factor: int) -> Array:
    finer = sparse_zeros(reads.size * factor, np.int64).reshape(*reads.shape, factor)
    used = np.nonzero(reads)
    finer[used] = reads[used][:, None]
    return finer.reshape(len(reads), -1)


def _first(chosen: Array, events: Array, offsets: Array) -> tuple[int, int]:
    event, offset = (int(np.broadcast_to(v, chosen.shape)[chosen][0]) for v in (events, offsets))
    return event, offset
