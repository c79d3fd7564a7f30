"""What threads would do if a test went on failing, found by running them on a copy of their registers.

They either retry for ever, which a trap on a timeout counts as, or go on. A loop that gives up after a
million tries is not run a million times: its counters and timers advance evenly, so they are moved
straight to where a comparison turns.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from mmatune.verify.emulator.findings import KernelFaultError
from mmatune.verify.emulator.lanes import WARP_BITS, Lanes, lanes_of
from mmatune.verify.emulator.machine import Warpgroup
from mmatune.verify.emulator.ptx.control_flow import must_abort
from mmatune.verify.emulator.ptx.operands import guarded
from mmatune.verify.emulator.ptx.program import Effect, Jump, Operation
from mmatune.verify.emulator.storage.memory import Array
from mmatune.verify.emulator.storage.regions import LocalMemory

_TRIES = 256
_STEPS = 500  # in one try
_EVEN = 4  # tries that show what advances evenly
_SETTLED = 40  # tries after which a back-off that doubles has stopped
_WIDEST = 40  # bits of a counter or a timer that a kernel could live to see change
_TRY_TIME = 2**10  # on the timers


@dataclass
class Try:
    """A warpgroup as some of its lanes are about to run a test. `places` has lanes, as bits, by their pc."""

    values: list[Array]
    junk: list[Array | None]
    local: LocalMemory
    time: int
    places: dict[int, int]
    written: set[int] = field(default_factory=set)  # from here to the next try
    compared: dict[int, tuple[Array, Array]] = field(default_factory=dict)  # by pc, in one lane


class _Loop:
    """`others` are the warpgroup's other runnable lanes, which join in if a warp's paths meet."""

    def __init__(
        self, warpgroup: Warpgroup, test: int, lanes: Lanes, outcome: Array, others: Mapping[int, int]
    ) -> None:
        self._operations, self._test, self._lanes = warpgroup.device.program.operations, test, lanes
        self._ghost = copy.copy(warpgroup)
        self._ghost.speculative = True
        look = self._operations[test].look
        assert look
        self._subject, self._outcome, self._others = look.subject(warpgroup, lanes), outcome, dict(others)
        self._looks, self.gave_up = 0, False
        self.divisors: set[int] = set()

    def run(self, start: Try) -> Try | None:
        """Fail the test once. Return the next try, or None if there is none."""
        ghost, places = self._ghost, dict(start.places)
        ghost.values, ghost.junk, ghost.time = list(start.values), list(start.junk), start.time
        ghost.local = copy.deepcopy(start.local) if start.local.nbytes else start.local
        for count in range(_STEPS):
            pc = min(places)
            operation = self._operations[pc]
            if any(places[pc] & warp and self._others.get(pc, 0) & warp for warp in WARP_BITS):
                places[pc] |= self._others.pop(pc)
            try:
                lanes = guarded(ghost, operation, lanes_of(places[pc]))
                if pc == self._test and count and self._is_retry(operation, lanes):
                    return Try(ghost.values, ghost.junk, ghost.local, ghost.time + _TRY_TIME, places)
                jumps = self._step(start, pc, lanes) if lanes.bits else []
            except KernelFaultError:  # for the real run to report
                break
            if jumps is None:
                aborts = operation.effect is Effect.ABORT or must_abort(ghost.device.program, pc)
                self.gave_up = not (aborts and self._has_waited)
                return None
            rest = places.pop(pc) - sum(bits for bits, _ in jumps)
            for bits, place in [*jumps, (rest, pc + 1)]:
                if bits:
                    places[place] = places.get(place, 0) | bits
        self.gave_up = True
        return None

    @property
    def _has_waited(self) -> bool:
        """A trap after one look is no timeout, unless that look has a time limit of its own."""
        return self._looks > 1 or "try_wait" in self._operations[self._test].opcode

    def _is_retry(self, operation: Operation, lanes: Lanes) -> bool:
        assert operation.look
        return lanes.bits == self._lanes.bits and operation.look.subject(self._ghost, lanes) == self._subject

    def _step(self, this: Try, pc: int, lanes: Lanes) -> list[tuple[int, int]] | None:
        """Return the lanes that jump, and where. None is for what cannot be done on registers alone."""
        ghost, operation = self._ghost, self._operations[pc]
        this.written.update(operation.writes)
        if look := operation.look:
            if not self._is_retry(operation, lanes):
                return None
            self._looks += 1
            look.show(ghost, lanes, self._outcome)
            return []
        if operation.quorum and operation.quorum(ghost, lanes):
            return None
        if operation.effect is Effect.ORDER:
            return []
        if operation.effect not in (Effect.PRIVATE, Effect.JUMP):
            return None
        if _compares_integers(operation):
            a, b = (ghost.values[slot][lanes.index[:1]] for slot in operation.reads[:2])
            this.compared[pc] = a, b
        if operation.opcode.startswith(("rem.", "div.u", "div.s")):
            self.divisors.add(int(ghost.values[operation.reads[1]][lanes.index[0]]) or 1)
        flow = operation.step(ghost, lanes)
        return [(bits, target.pc) for bits, target in flow.branches] if isinstance(flow, Jump) else []


def last_try(
    warpgroup: Warpgroup, first: Try, test: int, lanes: Lanes, outcome: Array, others: Mapping[int, int]
) -> Try | None:
    """The try after which the lanes would go on though the test gives `outcome`, or None if they never would."""
    loop, tries = _Loop(warpgroup, test, lanes, outcome, others), [first]
    for _ in range(_TRIES):
        this = tries[-1]
        if (following := loop.run(this)) is None:
            return this if loop.gave_up else None
        if following.places == this.places and not _changed(this, following):
            return None
        tries.append(following)
        if len(tries) <= _EVEN:
            continue
        recent = tries[-_EVEN:]
        changed = _changed(this, following)
        steps = {slot: step for slot in changed if (step := _even_step(recent, slot)) is not None}
        if len(steps) < len(changed) and len(tries) < _SETTLED:
            continue
        if (distance := _tries_to_a_turn(recent[:-1])) is None:
            return _giving_up_on_a_multiple(loop, following, steps, int(lanes.index[0]))
        if distance > _EVEN:
            tries = [_advanced(following, steps, distance - _EVEN)]
    return None


def _giving_up_on_a_multiple(loop: _Loop, start: Try, steps: Mapping[int, Array], lane: int) -> Try | None:
    """A mask, a shift or a remainder of a counter turns where the counter meets a multiple of something."""
    distances = set()
    for slot, step in steps.items():
        value, by = int(start.values[slot][lane]), int(step.view(f"i{step.itemsize}")[lane])
        for modulus in (
            {*(2**bit for bit in range(1, min(8 * step.itemsize, _WIDEST))), *loop.divisors} if by else ()
        ):
            distances.add((-value if by > 0 else value) % modulus // abs(by))
    for distance in sorted(distances):
        this = _advanced(start, steps, max(distance - _EVEN // 2, 0))
        for _ in range(_EVEN + 1):
            if (following := loop.run(this)) is None:
                return this if loop.gave_up else None
            this = following
    return None


def _compares_integers(operation: Operation) -> bool:
    return operation.opcode.startswith("setp.") and operation.opcode.rpartition(".")[2][1:] in (
        "16",
        "32",
        "64",
    )


def _changed(before: Try, after: Try) -> list[int]:
    return [slot for slot in before.written if (before.values[slot] != after.values[slot]).any()]


def _even_step(tries: list[Try], slot: int) -> Array | None:
    if tries[0].values[slot].dtype == np.bool_:
        return None
    first, *rest = (after.values[slot] - before.values[slot] for before, after in pairwise(tries))
    return np.asarray(first) if all((step == first).all() for step in rest) else None


def _tries_to_a_turn(tries: list[Try]) -> int | None:
    """After how many more tries the two sides of some comparison meet, as signed numbers or unsigned."""
    distances = []
    for pc in set.intersection(*(set(each.compared) for each in tries)):
        for kind in "iu":
            sides = ([side.view(f"{kind}{side.itemsize}").item() for side in t.compared[pc]] for t in tries)
            gaps = [a - b for a, b in sides]
            slope, *others = {after - before for before, after in pairwise(gaps)}
            if slope and not others and gaps[-1] * slope <= 0:
                distances.append(-gaps[-1] // slope)
    return min(distances, default=None)


def _advanced(start: Try, steps: Mapping[int, Array], count: int) -> Try:
    values = list(start.values)
    for slot, step in steps.items():
        values[slot] = values[slot] + step * step.dtype.type(count % 2 ** (8 * step.itemsize))
    return Try(values, start.junk, start.local, start.time + count * _TRY_TIME, start.places)
