"""Barriers of a warp, a CTA and a cluster. Threads arrive one by one, from anywhere in the code."""

from collections.abc import Callable

import numpy as np

from mmatune.arithmetic import round_up
from mmatune.verify.emulator.findings import KernelFaultError
from mmatune.verify.emulator.lanes import WARP, WIDTH, Lanes, lanes_of
from mmatune.verify.emulator.machine import Cluster, Cta, Warpgroup
from mmatune.verify.emulator.ops.warp import Members
from mmatune.verify.emulator.ptx.decoder import Decoder, handles, whole_warps
from mmatune.verify.emulator.ptx.operands import Destination
from mmatune.verify.emulator.ptx.program import Effect, Flow, Step, Wait
from mmatune.verify.emulator.storage.memory import Array
from mmatune.verify.emulator.sync.barriers import Barrier, Round

_TALLIES: dict[str, Callable[[list[bool]], int]] = {"popc": sum, "and": all, "or": any}


def _absent(this: Round, warpgroup: Warpgroup) -> Array:
    """The warpgroup's running threads that have not arrived."""
    return np.asarray(lanes_of(warpgroup.live).mask & (this.arrivals[warpgroup.clocks.thread] == 0))


def _count(this: Round, cta: Cta) -> tuple[int, int]:
    """The threads that have arrived and that are needed. A barrier counts whole warps."""
    arrived = running = 0
    for warpgroup in cta.warpgroups:
        came = this.arrivals[warpgroup.clocks.thread].reshape(-1, WARP).any(axis=1)
        missing = _absent(this, warpgroup).reshape(-1, WARP).any(axis=1)
        arrived += WARP * int((came & ~missing).sum())
        running += WARP * int((came | missing).sum())
    return arrived, this.expected or running


def _opening(cluster: Cluster) -> int:
    """The round from which threads may leave a barrier that is now complete.

    Where atomics show their order, all leave in the next. The last to come would otherwise lead both ways.
    """
    return cluster.device.rounds + (1 if cluster.device.program.uses_atomics else 0)


def _settle(barrier: Barrier, cta: Cta, number: int) -> None:
    arrived, needed = _count(barrier.current, cta)
    if arrived > needed:
        raise KernelFaultError(
            "barrier", f"{arrived} threads arrive together at barrier {number}, which counts {needed}"
        )
    if 0 < arrived == needed:
        if barrier.current.expected is None:  # threads that have exited count as arrived
            np.maximum(barrier.current.clock, cta.exit_clock, out=barrier.current.clock)
        barrier.complete(_opening(cta.cluster))


def _settle_cluster(cluster: Cluster) -> None:
    this = cluster.barrier.current
    if this.arrivals.any() and not any(_absent(this, warpgroup).any() for warpgroup in cluster.warpgroups):
        cluster.barrier.complete(_opening(cluster))


def _settle_warp(warpgroup: Warpgroup, team: int) -> None:
    barrier = warpgroup.warp_syncs[team]
    if not _absent(barrier.current, warpgroup)[lanes_of(team).index].any():
        del warpgroup.warp_syncs[team]
        barrier.complete(warpgroup.device.rounds)


def release_barriers(warpgroup: Warpgroup) -> None:
    """Some threads have exited, and may have been the last that a barrier was waiting for."""
    for number, barrier in warpgroup.cta.barriers.items():
        if barrier.current.arrivals.any():
            _settle(barrier, warpgroup.cta, number)
    for team in list(warpgroup.warp_syncs):
        _settle_warp(warpgroup, team)
    _settle_cluster(warpgroup.cluster)


def _wait(
    warpgroup: Warpgroup,
    lanes: Lanes,
    this: Round,
    reason: Callable[[], str],
    tally: tuple[Destination, str] | None = None,
) -> list[Wait]:
    def ready() -> bool:
        if done := this.opens <= warpgroup.device.rounds:
            warpgroup.clocks.meet(lanes, this.clock)
            if tally:
                result, operation = tally
                result.write(warpgroup, lanes, np.full(WIDTH, _TALLIES[operation](this.votes), result.stored))
        return done

    return [] if ready() else [Wait(lanes.bits, ready, reason)]


def _arrive(warpgroup: Warpgroup, lanes: Lanes, number: int, expected: int | None) -> tuple[Barrier, Round]:
    cta, clocks = warpgroup.cta, warpgroup.clocks
    if number > 15 or (expected is not None and (expected % WARP or not expected)):
        raise KernelFaultError(
            "barrier", f"barriers are 0 to 15 and count whole warps, not {number} and {expected}"
        )
    if number not in cta.barriers:
        cta.barriers[number] = Barrier(clocks.agents)
    barrier, everyone = cta.barriers[number], round_up(int(np.prod(warpgroup.device.block)), WARP)
    this, earlier = barrier.current, barrier.previous.arrivals
    if this.arrivals[clocks.thread[lanes.index]].any():
        raise KernelFaultError("barrier", f"threads arrive twice at barrier {number} before it completes")
    if this.arrivals.any() and (this.expected or everyone) != (expected or everyone):
        counts = f"{expected or everyone} threads here, but {this.expected or everyone}"
        raise KernelFaultError("barrier", f"barrier {number} counts {counts} for those already waiting")
    this.expected = expected
    # If these threads could overtake one of the last round, they could be counted in its place.
    unordered = clocks.release(lanes)[: len(earlier)] < earlier
    unordered[clocks.thread[lanes.index]] = False
    if unordered.any():
        line = warpgroup.device.timeline.lines[earlier[unordered][0]]
        raise KernelFaultError(
            "barrier",
            f"nothing orders this use of barrier {number} by {warpgroup.describe(lanes.bits)} after "
            f"its use by other threads at line {line}, so with other timing the two would mix",
        )
    return barrier, barrier.arrive(clocks, lanes)


@handles("bar", "barrier")
def named_barrier(d: Decoder) -> Step:
    d.flag("cta")
    action = d.choice("sync", "arrive", "red")
    if d.name == "bar" or d.flag("aligned"):
        d.quorum = whole_warps
    tally = None
    if action == "red":
        operation = d.choice(*_TALLIES)
        tally = d.destination(d.choice("u32" if operation == "popc" else "pred")), operation
    numbers = d.source("u32")
    counts = d.source("u32") if action == "arrive" or len(d.operands) > (action == "red") else None
    votes = d.source("pred") if tally else None

    def step(warpgroup: Warpgroup, everyone: Lanes) -> Flow:
        cta, waits = warpgroup.cta, []
        warpgroup.device.effort += 20
        warpgroup.clocks.end_loads(everyone)
        for number, lanes in everyone.by_value(numbers.of(warpgroup, everyone, "barrier number")):
            expected = int(counts.of(warpgroup, lanes, "thread count")[0]) if counts else None
            barrier, this = _arrive(warpgroup, lanes, number, expected)
            if votes:
                this.votes += votes.of(warpgroup, lanes, "predicate").tolist()
            _settle(barrier, cta, number)

            def reason(number: int = number, this: Round = this) -> str:
                return "barrier {}, which has {} of {} threads".format(number, *_count(this, cta))

            if action != "arrive":
                waits += _wait(warpgroup, lanes, this, reason, tally)
        return waits or None

    return step


@handles("bar.warp", effect=Effect.ORDER)
def warp_barrier(d: Decoder) -> Step:
    d.choice("sync")
    members = Members(d.source("b32"))

    def step(warpgroup: Warpgroup, lanes: Lanes) -> Flow:
        if not members.quorum(warpgroup, lanes):
            members.meet(warpgroup, lanes)
            return None
        waits = []
        for team in members.teams(warpgroup, lanes):
            key = next((k for k in warpgroup.warp_syncs if k & warpgroup.live == team), team)
            barrier = warpgroup.warp_syncs.setdefault(key, Barrier(warpgroup.clocks.agents))
            part = lanes_of(team & lanes.bits)
            this = barrier.arrive(warpgroup.clocks, part)
            _settle_warp(warpgroup, key)
            waits += _wait(warpgroup, part, this, lambda: "the rest of the warp")
        return waits or None

    return step


@handles("barrier.cluster")
def cluster_barrier(d: Decoder) -> Step:
    d.needs("sm_90")
    if d.flag("aligned"):
        d.quorum = whole_warps
    arrives = d.choice("arrive", "wait") == "arrive"
    relaxed = d.option(*(("release", "relaxed") if arrives else ("acquire",))) == "relaxed"

    def arrive(warpgroup: Warpgroup, lanes: Lanes) -> None:
        barrier = warpgroup.cluster.barrier
        if warpgroup.cluster_arrivals[lanes.index].any():
            raise KernelFaultError(
                "barrier", "threads arrive at the cluster barrier again with no wait between"
            )
        warpgroup.cluster_arrivals[lanes.index] = barrier.completed + 1
        if not relaxed:
            warpgroup.clocks.widen(lanes)
            warpgroup.clocks.end_loads(lanes)
        barrier.arrive(warpgroup.clocks, lanes, relaxed=relaxed)
        _settle_cluster(warpgroup.cluster)

    def wait(warpgroup: Warpgroup, lanes: Lanes) -> Flow:
        cluster, due = warpgroup.cluster, warpgroup.cluster_arrivals[lanes.index]
        if not due.all():
            raise KernelFaultError(
                "deadlock", f"{warpgroup.describe(lanes.bits)} wait at the cluster barrier without arriving"
            )
        this = cluster.barrier.current if due[0] > cluster.barrier.completed else cluster.barrier.previous
        warpgroup.cluster_arrivals[lanes.index] = 0

        def ready() -> bool:
            if done := this.opens <= warpgroup.device.rounds:
                warpgroup.clocks.acquire(lanes, this.clock)
            return done

        def reason() -> str:
            absent = sum(int(_absent(this, other).sum()) for other in cluster.warpgroups)
            return f"the cluster barrier, which {absent} threads have not reached"

        return None if ready() else [Wait(lanes.bits, ready, reason)]

    return arrive if arrives else wait
