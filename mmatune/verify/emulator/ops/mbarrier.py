"""mbarrier instructions."""

from collections.abc import Iterator

import numpy as np

from mmatune.verify.emulator.barriers import MAX_COUNT, Mbarrier
from mmatune.verify.emulator.clocks import MAX_MBARRIERS, Plane
from mmatune.verify.emulator.decoder import Decoder, handles
from mmatune.verify.emulator.findings import KernelFaultError
from mmatune.verify.emulator.lanes import WIDTH, Lanes
from mmatune.verify.emulator.machine import Cta, Warpgroup
from mmatune.verify.emulator.memory import Array
from mmatune.verify.emulator.operands import Address, elementwise
from mmatune.verify.emulator.program import Flow, Poll, Step
from mmatune.verify.emulator.spaces import find_shared

_PHASE_SHIFT = 32  # a state is the phase above the pending count


def mbarrier_at(warpgroup: Warpgroup, lanes: Lanes, cta: Cta, offset: int) -> Mbarrier:
    """The mbarrier that `lanes` are about to use, once it is sure that they may."""
    clocks, agents = warpgroup.clocks, warpgroup.clocks.agents
    if cta is not warpgroup.cta:
        cta.shared.check_reachable(clocks, lanes.index, "mbarrier operation")
    barrier = cta.mbarriers.get(offset)
    if barrier is None or not cta.shared.is_mbarrier[offset // 8]:
        cta.shared.check_range("mbarrier operation", np.array([offset]), 8)
        why = "it was invalidated or overwritten" if barrier else "no mbarrier.init is ordered before this"
        raise KernelFaultError("mbarrier", f"there is no mbarrier at {offset:#x}: {why}")
    if lanes.bits & ~barrier.informed.get(warpgroup, 0):
        if not clocks.knows(lanes.index, barrier.init[None]).any(axis=1).all():
            init = int(barrier.init[0])
            raise KernelFaultError(
                "race",
                f"this use of {barrier.name} races with its initialisation at line {agents.line_of(init)}"
                f"{agents.owner(init)}; no barrier orders the two",
            )
        barrier.informed[warpgroup] = barrier.informed.get(warpgroup, 0) | lanes.bits
    warpgroup.device.effort += 5
    return barrier


def _each(
    warpgroup: Warpgroup, everyone: Lanes, address: Address, *, remote: bool = False
) -> Iterator[tuple[Mbarrier, Lanes]]:
    for value, lanes in everyone.by_value(address.of(warpgroup, everyone)):
        cta, offset = find_shared(warpgroup, address.space, value)
        if cta is not warpgroup.cta and not remote:
            raise KernelFaultError(
                "mbarrier", "this operation works only on an mbarrier of the thread's own CTA"
            )
        barrier = mbarrier_at(warpgroup, lanes, cta, offset)
        threads, tick = warpgroup.clocks.thread[lanes.index], warpgroup.device.timeline.tick()
        barrier.last_use[threads] = tick
        if cta is not warpgroup.cta:
            cta.shared.in_use[threads] = tick
        yield barrier, lanes


def _overwrite(
    warpgroup: Warpgroup, lanes: Lanes, address: Address, value: int, verb: str
) -> tuple[int, Array]:
    """Start or end an mbarrier's life. To any other access its bytes are junk."""
    cta, offset = find_shared(warpgroup, address.space, value)
    if cta is not warpgroup.cta:
        raise KernelFaultError("mbarrier", f"{verb} works only in the thread's own CTA")
    if old := cta.mbarriers.get(offset):
        unordered = warpgroup.clocks.release(lanes)[: len(old.last_use)] < old.last_use
        if unordered.any():
            line = warpgroup.device.timeline.lines[old.last_use[unordered][0]]
            raise KernelFaultError("race", f"this {verb} races with a use of {old.name} at line {line}")
    access = warpgroup.access(lanes.index, Plane.STORED, verb)
    opaque = np.full((len(lanes.index), 8), 0xFF, np.uint8)
    cta.shared.write(access, np.full(len(opaque), offset), opaque, opaque)
    return offset, access.events


@handles("mbarrier.init")
def initialise(d: Decoder) -> Step:
    d.choice("b64")
    address, counts = d.address(d.space("shared")), d.source("u32")

    def step(warpgroup: Warpgroup, everyone: Lanes) -> None:
        cta, agents = warpgroup.cta, warpgroup.clocks.agents
        for value, lanes in everyone.by_value(address.of(warpgroup, everyone)):
            if not 1 <= (count := int(counts.of(warpgroup, lanes, "count")[0])) <= MAX_COUNT:
                raise KernelFaultError(
                    "mbarrier", f"an mbarrier counts 1 to {MAX_COUNT} arrivals, not {count}"
                )
            offset, events = _overwrite(warpgroup, lanes, address, value, "mbarrier.init")
            slot = [*cta.mbarriers, offset].index(offset)
            if slot >= MAX_MBARRIERS:
                raise d.error(f"the emulator takes {MAX_MBARRIERS} mbarriers in a CTA")
            agent = Plane.MBARRIER * agents.threads + cta.rank * MAX_MBARRIERS + slot
            cta.mbarriers[offset] = Mbarrier(agents, agent, offset, count, events)
            cta.shared.is_mbarrier[offset // 8] = True

    return step


@handles("mbarrier.inval")
def invalidate(d: Decoder) -> Step:
    d.choice("b64")
    address = d.address(d.space("shared"))

    def step(warpgroup: Warpgroup, everyone: Lanes) -> None:
        for value, lanes in everyone.by_value(address.of(warpgroup, everyone)):
            mbarrier_at(warpgroup, lanes, *find_shared(warpgroup, address.space, value))
            _overwrite(warpgroup, lanes, address, value, "mbarrier.inval")

    return step


@handles("mbarrier.arrive", "mbarrier.arrive_drop")
def arrive(d: Decoder) -> Step:
    expects, must_not_complete, drops = d.flag("expect_tx"), d.flag("noComplete"), d.name.endswith("drop")
    relaxed, space = d.option("release", "relaxed") == "relaxed", d.space("shared", "shared::cluster")
    cluster_wide = d.option("cta", "cluster") == "cluster" and not relaxed
    state, address = d.destination(d.choice("b64")), d.address(space)
    amounts = d.source("u32", None if d.operands or expects else 1)

    def step(warpgroup: Warpgroup, everyone: Lanes) -> None:
        if cluster_wide:
            warpgroup.clocks.widen(everyone)
        for barrier, lanes in _each(warpgroup, everyone, address, remote=True):
            amount, phase = int(amounts.of(warpgroup, lanes, "count").sum()), barrier.phase
            arrivals, nbytes = (len(lanes.index), amount) if expects else (amount, 0)
            state.write(warpgroup, lanes, np.full(WIDTH, phase << _PHASE_SHIFT | barrier.pending, np.uint64))
            barrier.join_phase(warpgroup.clocks, lanes, "arrival")
            barrier.expected -= arrivals * drops
            clock = warpgroup.clocks.release(lanes, relaxed=relaxed)
            if barrier not in warpgroup.cta.mbarriers.values():
                barrier.set_aside(clock)
            barrier.update(clock, arrivals, nbytes)
            if must_not_complete and barrier.phase != phase:
                raise KernelFaultError(
                    "mbarrier", f"a .noComplete arrival completes a phase of {barrier.name}"
                )
        warpgroup.device.changes += 1

    return step


@handles("mbarrier.expect_tx", "mbarrier.complete_tx")
def count_bytes(d: Decoder) -> Step:
    d.needs("sm_90")
    d.choice("b64")
    d.flag("relaxed")
    d.option("cta", "cluster")
    address, amounts = d.address(d.space("shared", "shared::cluster")), d.source("u32")
    sign = 1 if d.name == "mbarrier.expect_tx" else -1

    def step(warpgroup: Warpgroup, everyone: Lanes) -> None:
        for barrier, lanes in _each(warpgroup, everyone, address, remote=True):
            barrier.join_phase(warpgroup.clocks, lanes, "byte count")
            nbytes = sign * int(amounts.of(warpgroup, lanes, "byte count").sum())
            barrier.update(warpgroup.clocks.release(lanes, relaxed=True), nbytes=nbytes)
        warpgroup.device.changes += 1

    return step


@handles("cp.async.mbarrier.arrive")
def arrive_after_copies(d: Decoder) -> Step:
    d.choice("b64")
    counts, address = d.flag("noinc"), d.address(d.space("shared"))

    def step(warpgroup: Warpgroup, everyone: Lanes) -> None:
        clocks = warpgroup.clocks
        for barrier, lanes in _each(warpgroup, everyone, address):
            barrier.join_phase(clocks, lanes, "arrival")
            clock = clocks.release(lanes, relaxed=True)
            clock[clocks.agent(Plane.COPIED, lanes.index)] = warpgroup.device.timeline.now
            barrier.update(clock, len(lanes.index) * counts)
        warpgroup.device.changes += 1

    return step


@handles("mbarrier.test_wait", "mbarrier.try_wait")
def test_phase(d: Decoder) -> Step:
    by_parity = d.flag("parity")
    relaxed = d.option("acquire", "relaxed") == "relaxed"  # within a CTA, every wait is taken to acquire
    cluster_wide = d.option("cta", "cluster") == "cluster" and not relaxed
    d.choice("b64")
    space, outcome = d.space("shared"), d.destination("pred")
    address, phases = d.address(space), d.source("u32" if by_parity else "b64")
    if d.operands and d.name == "mbarrier.try_wait":
        d.source("u32")  # a time limit

    def step(warpgroup: Warpgroup, everyone: Lanes) -> Flow:
        passed, failed, awaited = np.zeros(WIDTH, np.bool_), 0, None
        for barrier, users in _each(warpgroup, everyone, address):
            wanted = phases.of(warpgroup, users, "phase") >> (0 if by_parity else _PHASE_SHIFT) & 1
            for parity, lanes in users.by_value(wanted):
                if barrier.phase % 2 != parity:
                    barrier.observe(warpgroup.clocks, lanes, cluster_wide=cluster_wide)
                    passed |= lanes.mask
                else:
                    failed, awaited = failed | lanes.bits, barrier
        outcome.write(warpgroup, everyone, passed)
        return Poll(failed, lambda: str(awaited)) if failed else None

    return step


@handles("mbarrier.pending_count")
def pending_count(d: Decoder) -> Step:
    return elementwise(
        d.destination("u32"), d.sources(d.choice("b64")), lambda state: state.astype(np.uint32)
    )
