"""Exchanges within a warp.

Those with a member mask also order their members' memory accesses. The ISA does not promise that,
but the card gives it, and libraries rely on it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from mmatune.verify.emulator.findings import KernelFaultError, Schedule
from mmatune.verify.emulator.lanes import LANE, WARP, WIDTH, Lanes, bits_of, lanes_of, lowest
from mmatune.verify.emulator.machine import Warpgroup
from mmatune.verify.emulator.ptx.control_flow import reachable
from mmatune.verify.emulator.ptx.decoder import Decoder, computes, handles
from mmatune.verify.emulator.ptx.operands import Destination, Source, all_junk, unsigned
from mmatune.verify.emulator.ptx.program import Operation, Program, Step
from mmatune.verify.emulator.storage.memory import Array

_VOTES: dict[str, Callable[[int, int], int]] = {
    "all": lambda yes, members: yes == members,
    "any": lambda yes, members: yes != 0,
    "uni": lambda yes, members: yes in (0, members),
    "ballot": lambda yes, members: _in_warp(yes),
}
_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add, "min": np.minimum, "max": np.maximum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip
_FOR_ALL_LANES_ALIKE = ("bar.", "barrier.", "tcgen05.dealloc", "tcgen05.relinquish_alloc_permit")


def _in_warp(bits: int) -> int:
    return bits >> lowest(bits) // WARP * WARP if bits else 0


@dataclass(frozen=True)
class Members:
    """A member mask operand."""

    mask: Source

    def teams(self, warpgroup: Warpgroup, lanes: Lanes) -> list[int]:
        """The sets of running threads that `lanes` name."""
        teams = []
        for mask, part in lanes.by_value(self.mask.of(warpgroup, lanes, "member mask")):
            for bits in part.warps():
                team = mask << lowest(bits) // WARP * WARP & warpgroup.live
                if bits & ~team:
                    who = warpgroup.describe(bits & ~team)
                    raise KernelFaultError(
                        "divergence", f"the member mask {mask:#x} leaves out {who}, which run this"
                    )
                teams.append(team)
        return teams

    def quorum(self, warpgroup: Warpgroup, lanes: Lanes) -> int:
        late = 0
        for team in self.teams(warpgroup, lanes):
            late |= team & lanes.bits if team & ~lanes.bits else 0
        return late

    def meet(self, warpgroup: Warpgroup, lanes: Lanes) -> list[Lanes]:
        teams = [lanes_of(team & lanes.bits) for team in self.teams(warpgroup, lanes)]
        if warpgroup.speculative:
            return teams
        for part in [lanes] if len(teams) == len(lanes.warps()) else teams:
            warpgroup.clocks.sync_warps(part)
        return teams


def _members(d: Decoder) -> Members:
    d.choice("sync")
    members = Members(d.source("b32"))
    d.quorum = members.quorum
    return members


@computes("shfl")
def shuffle(d: Decoder) -> Step:
    mode, dtype = d.choice("up", "down", "bfly", "idx"), d.choice("b32")
    destination, in_range = d.pair(dtype)
    source, *selectors = d.sources(dtype, dtype, dtype)
    members = _members(d)
    lane = LANE % WARP

    def step(warpgroup: Warpgroup, lanes: Lanes) -> None:
        members.meet(warpgroup, lanes)
        b, c = (selector.value(warpgroup).astype(np.int64) for selector in selectors)
        b, segment = b & 31, c >> 8 & 31
        limit = lane & segment | c & 31 & ~segment
        choices = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": lane & segment | b & ~segment}
        wanted = choices[mode]
        valid = wanted >= limit if mode == "up" else wanted <= limit
        origin = LANE - lane + np.where(valid, wanted, lane)
        unsure = (selectors[0].junk(warpgroup) | selectors[1].junk(warpgroup)) != 0
        junk = source.junk(warpgroup)[origin] | all_junk(unsure | ~lanes.mask[origin], unsigned(32))
        destination.write(warpgroup, lanes, source.value(warpgroup)[origin], junk)
        if in_range:
            in_range.write(warpgroup, lanes, valid, unsure)

    return step


def _by_team(
    members: Members, source: Source, destination: Destination, compute: Callable[[Lanes, Array], object]
) -> Step:
    """One result for each team. Junk in any member spoils it."""

    def step(warpgroup: Warpgroup, lanes: Lanes) -> None:
        result, spoilt = np.zeros(WIDTH, destination.stored), np.zeros(WIDTH, np.bool_)
        for team in members.meet(warpgroup, lanes):
            result[team.index] = compute(team, source.value(warpgroup))
            spoilt[team.index] = source.junk(warpgroup)[team.index].any()
        destination.write(warpgroup, lanes, result, all_junk(spoilt, destination.stored))

    return step


@computes("vote")
def vote(d: Decoder) -> Step:
    mode = d.choice(*_VOTES)
    destination, source = d.destination(d.choice("b32" if mode == "ballot" else "pred")), d.source("pred")
    members = _members(d)

    def count(team: Lanes, votes: Array) -> int:
        return _VOTES[mode](bits_of(votes) & team.bits, team.bits)

    return _by_team(members, source, destination, count)


@computes("redux")
def reduce_warp(d: Decoder) -> Step:
    operation, dtype = _REDUCTIONS[d.choice(*_REDUCTIONS)], d.choice("u32", "s32", "b32")
    destination, source, members = d.destination(dtype), d.source(dtype), _members(d)

    def total(team: Lanes, values: Array) -> int:
        return int(operation.reduce(values[team.index])) % 2**32

    return _by_team(members, source, destination, total)


@computes("match")
def match(d: Decoder) -> Step:
    everyone, dtype = d.choice("any", "all") == "all", d.choice("b32", "b64")
    (destination, agreed), source, members = d.pair("b32"), d.source(dtype), _members(d)

    def alike(team: Lanes, values: Array) -> Array:
        same = values[team.index, None] == values[team.index]
        return np.where(same.all() or not everyone, (same << team.index % WARP).sum(axis=1), 0)

    find_masks = _by_team(members, source, destination, alike)
    masks = Source(destination.slot, "the mask", destination.stored, destination.stored)

    def step(warpgroup: Warpgroup, lanes: Lanes) -> None:
        find_masks(warpgroup, lanes)
        if agreed:
            agreed.write(warpgroup, lanes, masks.value(warpgroup) != 0, masks.junk(warpgroup) != 0)

    return step


def _tells_lanes_apart(program: Program, operation: Operation) -> bool:
    """By their places in the warp, or by the groups of copies that each has of its own."""
    opcode = operation.opcode
    if opcode.startswith(("bar.warp", "elect")):
        mask = operation.reads[0]
        return program.junk[mask] is not None or bool((program.values[mask] != 2**WARP - 1).any())
    if opcode.startswith(_FOR_ALL_LANES_ALIKE):
        return False
    return (
        bool(operation.quorum) or opcode.startswith(("activemask", "cp.async.mbarrier")) or "wait_" in opcode
    )


def _telling_registers(program: Program, pc: int, leader: int) -> set[int] | None:
    """All that may be read after the election at `pc`, or None if lanes can be told apart in another way."""
    later = list(reachable(program.operations, pc + 1))
    read = {slot for operation in later for slot in operation.reads}
    by_lane = any(_tells_lanes_apart(program, operation) for operation in later)
    return None if by_lane or leader in read or program.local_bytes else read


def _leader_matters(warpgroup: Warpgroup, teams: list[Lanes], registers: set[int] | None) -> bool:
    """It does not if a team's lanes are alike in all that the rest of the kernel can tell them by."""
    if registers is None:
        return True
    states: list[Array] = [warpgroup.clocks.own, warpgroup.clocks.fenced, warpgroup.cluster_arrivals]
    if memory := warpgroup.cta.tensor_memory:  # a commit covers only what its own thread has issued
        states.append(np.isin(warpgroup.clocks.thread, list(memory.shadow.queued)) * (LANE + 1))
    states += [warpgroup.values[slot] for slot in registers]
    states += [junk for slot in registers if (junk := warpgroup.junk[slot]) is not None]
    return any((state[team.index] != state[team.index[0]]).any() for team in teams for state in states)


@handles("elect")
def elect(d: Decoder) -> Step:
    d.needs("sm_90")
    (leader, elected), members = d.pair("b32"), _members(d)
    if elected is None:
        raise d.error("it needs a destination of the form d|p")
    telling = cache(partial(_telling_registers, d.program, d.pc, leader.slot))  # once all is decoded

    def step(warpgroup: Warpgroup, lanes: Lanes) -> None:
        device, teams, chosen = warpgroup.device, members.meet(warpgroup, lanes), np.zeros(WIDTH, np.uint32)
        if Schedule.LAST_LANE not in device.findings.suspects and _leader_matters(
            warpgroup, teams, telling()
        ):
            device.suspect(Schedule.LAST_LANE)
        for team in teams:
            chosen[team.index] = team.index[-1 if device.schedule is Schedule.LAST_LANE else 0]
        leader.write(warpgroup, lanes, chosen % WARP)
        elected.write(warpgroup, lanes, chosen == LANE)

    return step


@computes("activemask")
def active_mask(d: Decoder) -> Step:
    destination = d.destination(d.choice("b32"))

    def step(warpgroup: Warpgroup, lanes: Lanes) -> None:
        masks = np.packbits(lanes.mask, bitorder="little").view(np.uint32)
        destination.write(warpgroup, lanes, np.repeat(masks, WARP))

    return step
