"""Who knows what: the happens-before relation, as vector clocks.

Every access takes the next tick of one launch-wide counter and belongs to an agent. An agent is a
thread on one `Plane`, or an mbarrier. A thread's clock holds, for each agent of its cluster, the
latest tick that the thread is sure of. Barriers hand clocks on. Asynchronous work is done at once,
but in the name of an agent whose entry only the matching wait advances, so a missing wait shows
whatever order the threads ran in.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from mmatune.verify.emulator.lanes import LANE, WIDTH, Lanes, lanes_of, lowest
from mmatune.verify.emulator.storage.memory import Array, sparse_zeros

MAX_MBARRIERS = 512  # in a CTA
_ALWAYS = 2**31 - 1

# An event is one int64: the tick, a flag for atomic and volatile accesses, the cluster, the agent.
AGENT_MASK = 2**18 - 1
CLUSTER_SHIFT, CLUSTER_MASK = 18, 2**16 - 1
STRONG = 1 << 34
TICK_SHIFT = 35
MAX_TICKS = 2**28 - 2**20


class Plane(IntEnum):
    """What is known of a thread, up to some tick. A fenced plane follows the plane that it covers."""

    EXECUTED = 0  # it ran this far, so its loads are over
    STORED = 1  # its stores are visible
    STORED_FENCED = 2  # ... to the async proxy too
    COPIED = 3  # its cp.async copies are complete
    COPIED_FENCED = 4
    STORED_DEVICE = 5  # its stores are released to other clusters
    BULK_READ = 6  # its bulk stores have read their source
    BULK_WRITTEN = 7
    WGMMA = 8  # the warpgroup that it leads has finished its wgmmas
    CLUSTER = 9  # its loads and stores were released and acquired at the cluster's scope
    TENSOR = 10  # its tcgen05.mma and tcgen05.cp are complete
    LOADED = 11  # its loads are over even for the async proxy
    MBARRIER = 12  # not a thread's: one entry for each mbarrier


@dataclass(frozen=True)
class Import:
    """Clocks of other clusters that `threads` got through global memory. A relaxed load only sees them.

    `trusted` marks an `atom` with no `.sem`, or a volatile load. CUDA's own idiom takes those to acquire for
    any later access that bypasses L1.
    """

    threads: Array
    tick: int
    clocks: dict[int, Array]
    acquired: bool
    trusted: bool


class Timeline:
    """The launch's counter, with the PTX line of each tick."""

    def __init__(self) -> None:
        self.lines = [0]
        self.line = 0
        self.now = 0

    def tick(self) -> int:
        self.lines.append(self.line)
        self.now += 1
        return self.now


class Agents:
    """The numbering of one cluster's agents."""

    def __init__(self, timeline: Timeline, cluster: int, ctas: int, threads_per_cta: int) -> None:
        self.timeline, self.cluster = timeline, cluster
        self.threads_per_cta = threads_per_cta
        self.threads = ctas * threads_per_cta
        self.count = Plane.MBARRIER * self.threads + ctas * MAX_MBARRIERS
        self.imports: list[Import] = []

    def blank(self) -> Array:
        return np.zeros(self.count, np.int32)

    def plane(self, clock: Array, plane: Plane) -> Array:
        return clock[..., plane * self.threads : (plane + 1) * self.threads]

    def event(self, agents: Array, tick: int) -> Array:
        return agents + (tick << TICK_SHIFT | self.cluster << CLUSTER_SHIFT)

    def plane_of(self, event: int) -> Plane:
        return Plane(min((event & AGENT_MASK) // self.threads, Plane.MBARRIER))

    def line_of(self, event: int) -> int:
        return self.timeline.lines[event >> TICK_SHIFT]

    def owner(self, event: int) -> str:
        """Words such as " by thread 3", or none for a copy that an mbarrier tracks."""
        if event >> CLUSTER_SHIFT & CLUSTER_MASK != self.cluster:
            return " by another CTA"
        if self.plane_of(event) is Plane.MBARRIER:
            return ""
        rank, thread = divmod((event & AGENT_MASK) % self.threads, self.threads_per_cta)
        who = f"warpgroup {thread // WIDTH}" if self.plane_of(event) is Plane.WGMMA else f"thread {thread}"
        return f" by {who}" + (f" of cluster rank {rank}" if self.threads > self.threads_per_cta else "")


class Clocks:
    """The clocks of one warpgroup's threads.

    Threads that know the same share a row of `table`. What each knows of itself is in `own`.
    """

    def __init__(self, agents: Agents, first_thread: int) -> None:
        self.agents = agents
        self.thread = first_thread + LANE
        self.table = sparse_zeros(WIDTH * agents.count, np.int32).reshape(WIDTH, -1)
        self.row = np.zeros(WIDTH, np.intp)
        self.classes = {2**WIDTH - 1}
        self.own = np.zeros((WIDTH, len(Plane)), np.int32)
        self.own[:, [Plane.EXECUTED, Plane.STORED]] = _ALWAYS
        self.fenced = np.zeros(WIDTH, np.int32)  # the tick of each thread's last release fence
        self._own_agents = self.thread[:, None] + np.arange(Plane.MBARRIER) * agents.threads

    def agent(self, plane: Plane, lanes: Array) -> Array:
        return np.asarray(self.thread[lanes] + plane * self.agents.threads)

    def release(self, lanes: Lanes, *, relaxed: bool = False) -> Array:
        """All that `lanes` know. A relaxed operation passes on their own stores only up to a fence."""
        first, *others = (self.table[lowest(c)] for c in self.classes if c & lanes.bits)
        clock: Array = first.copy()
        for other in others:
            np.maximum(clock, other, out=clock)
        agents, ticks = self._own_entries(lanes)
        if relaxed:
            ticks[:, Plane.STORED] = self.fenced[lanes.index]
        clock[agents] = np.maximum(clock[agents], ticks)
        return clock

    def acquire(self, lanes: Lanes, clock: Array) -> None:
        for row in self.rows(lanes):
            np.maximum(row, clock, out=row)

    def meet(self, lanes: Lanes, clock: Array) -> None:
        """Give `lanes` one clock, which must cover all that they know."""
        self.rows(lanes)
        self.classes = {c for c in self.classes if not c & lanes.bits} | {lanes.bits}
        self.table[lowest(lanes.bits)] = clock
        self.row[lanes.index] = lowest(lanes.bits)

    def sync_warps(self, lanes: Lanes) -> None:
        """Order `lanes` among themselves, warp by warp."""
        for bits in lanes.warps():
            if bits not in self.classes:
                self.meet(lanes_of(bits), self.release(lanes_of(bits)))
        agents, ticks = self._own_entries(lanes)
        cells = self.row[lanes.index, None] * self.agents.count + agents
        flat = self.table.reshape(-1)
        flat[cells] = np.maximum(flat[cells], ticks)

    def advance(self, lanes: Lanes, source: Plane, target: Plane) -> None:
        """A fence: all that `lanes` know on one plane now holds on another."""
        for row in self.rows(lanes):
            covered = self.agents.plane(row, target)
            np.maximum(covered, self.agents.plane(row, source), out=covered)
        self.own[lanes.index, target] = np.minimum(self.own[lanes.index, source], self.agents.timeline.now)

    def end_loads(self, lanes: Lanes) -> None:
        self.own[lanes.index, Plane.LOADED] = self.agents.timeline.now

    def widen(self, lanes: Lanes) -> None:
        """A fence or a release at the cluster's scope, or wider."""
        if self.agents.threads > self.agents.threads_per_cta:
            self.advance(lanes, Plane.STORED, Plane.CLUSTER)

    def rows(self, lanes: Lanes) -> list[Array]:
        """The rows of `lanes`, first split from those of other lanes so that they may be changed."""
        for bits in [c for c in self.classes if c & lanes.bits and c & ~lanes.bits]:
            stays = bits & lanes.bits if lanes.bits >> lowest(bits) & 1 else bits & ~lanes.bits
            leaves = bits ^ stays
            self.table[lowest(leaves)] = self.table[lowest(bits)]
            self.row[lanes_of(leaves).index] = lowest(leaves)
            self.classes ^= {bits, stays, leaves}
        return [self.table[lowest(c)] for c in self.classes if c & lanes.bits]

    def all_know(self, lanes: Lanes, agent: int, tick: int) -> bool:
        """The same as `knows`, for an agent that is not one of these threads."""
        return all(self.table[lowest(c), agent] >= tick for c in self.classes if c & lanes.bits)

    def knows(self, lanes: Array, events: Array, *, past_l1: bool = True, lenient: bool = True) -> Array:
        """Whether each lane is ordered after each event of its row. The event 0 is known to all.

        An access `past_l1` needs no acquire: after a trusted import, or if `lenient` after any.
        """
        agents, ticks = events & AGENT_MASK, events >> TICK_SHIFT
        cluster = events >> CLUSTER_SHIFT & CLUSTER_MASK
        cells = (self.row[lanes] * self.agents.count)[:, None] + agents
        known: Array = self.table.reshape(-1)[cells] >= ticks
        if not known.all():
            plane, thread = np.divmod(agents, self.agents.threads)
            own = self.own[lanes[:, None], np.minimum(plane, Plane.MBARRIER)]
            known |= (thread == self.thread[lanes, None]) & (own >= ticks)
        if (foreign := (cluster != self.agents.cluster) & (ticks > 0)).any():
            known &= ~foreign
            is_store = agents // self.agents.threads == Plane.STORED
            agents = agents + np.where(is_store, Plane.STORED_DEVICE - Plane.STORED, 0) * self.agents.threads
            for entry in self.agents.imports:
                counts = entry.acquired or (past_l1 and (entry.trusted or lenient))
                if counts and (informed := self.informed(lanes, entry)).any():
                    for other in entry.clocks.keys() & set(np.unique(cluster[foreign]).tolist()):
                        told = entry.clocks[other][agents] >= ticks
                        known |= foreign & (cluster == other) & informed[:, None] & told
        return known

    def informed(self, lanes: Array, entry: Import) -> Array:
        """Which of `lanes` made the import, or are ordered after it."""
        after = self.table[self.row[lanes, None], entry.threads] >= entry.tick
        return np.asarray((after | (self.thread[lanes, None] == entry.threads)).any(axis=1))

    def _own_entries(self, lanes: Lanes) -> tuple[Array, Array]:
        ticks = np.minimum(self.own[lanes.index, : Plane.MBARRIER], self.agents.timeline.now)
        return self._own_agents[lanes.index], ticks
