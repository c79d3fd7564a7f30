"""Finds the try at which a waiting loop gives up.

A loop that gives up after a million tries is not run a million times: its counters and timers advance
evenly, so they are moved straight to where a comparison turns.
"""

from collections.abc import Mapping
from enum import Enum, auto
from itertools import pairwise

import numpy as np

from mmatune.verify.emulator.lanes import lowest
from mmatune.verify.emulator.storage.memory import Array
from mmatune.verify.emulator.waits.loop import TRY_TIME, Loop
from mmatune.verify.emulator.waits.state import State

_TRIES = 256
_EVEN = 4  # tries that show what advances evenly
_SETTLED = 40  # tries after which a back-off that doubles has stopped
_WIDEST = 40  # bits of a counter or a timer that a kernel could live to see change


class NoTry(Enum):
    NEVER = auto()  # the threads retry for ever, which a trap on a timeout counts as
    UNKNOWN = auto()  # they have a way out, and no try was found that takes it


def last_try(loop: Loop) -> State | NoTry:
    """The try after which the threads go on though the test fails."""
    tries, all_even, tried_multiples = [loop.first], True, False
    for _ in range(_TRIES):
        this = tries[-1]
        if (following := loop.run(this)) is None:
            if loop.gave_up:
                return this
            if all_even:
                return NoTry.NEVER
            break  # what was left behind on the way to the trap might have ended the loop sooner
        changed = [slot for slot in loop.written if (this.values[slot] != following.values[slot]).any()]
        if following.places == this.places and not (
            changed or loop.reads_a_timer or (this.local.data != following.local.data).any()
        ):
            return NoTry.NEVER
        tries.append(following)
        if len(tries) <= _EVEN:
            continue
        recent = tries[-_EVEN:]
        steps = {slot: step for slot in changed if (step := _even_step(recent, slot)) is not None}
        if len(steps) < len(changed) and len(tries) < _SETTLED:
            continue
        # A comparison of, say, a masked or converted counter can turn and turn back between two skips.
        uneven = [pc for pc, operands in this.operands.items() if operands != recent[0].operands.get(pc)]
        all_even &= len(steps) == len(changed) and not loop.steers(uneven)
        distance = _tries_to_a_turn(recent[:-1])
        if distance is None or (loop.masks and not tried_multiples):
            tried_multiples = True
            if loop.may_leave and (last := _on_a_multiple(loop, following, steps, distance)):
                return last
            if distance is None or not loop.may_leave:
                break
        if distance > _EVEN:
            tries = [_advanced(following, steps, distance - _EVEN)]
    return NoTry.UNKNOWN if loop.may_leave else NoTry.NEVER


def traps_soon(loop: Loop) -> bool:
    return _ends_soon(loop, loop.first) is NoTry.NEVER


def _ends_soon(loop: Loop, this: State) -> State | NoTry | None:
    """As `last_try`, or None if the loop outlasts the next few tries."""
    for _ in range(_EVEN + 1):
        if (following := loop.run(this)) is None:
            return this if loop.gave_up else NoTry.NEVER
        this = following
    return None


def _on_a_multiple(
    loop: Loop, start: State, steps: Mapping[int, Array], before: int | None
) -> State | NoTry | None:
    """A mask, a shift or a remainder of a counter turns where the counter meets a multiple of something."""
    distances, lane = set(), lowest(start.places[min(start.places)])
    for slot, step in steps.items():
        value, by = int(start.values[slot][lane]), int(step.view(f"i{step.itemsize}")[lane])
        moduli = {2**bit for bit in range(1, min(8 * step.itemsize, _WIDEST))} | loop.divisors
        if by:
            distances |= {(-value if by > 0 else value) % modulus // abs(by) for modulus in moduli}
    for distance in sorted(each for each in distances if before is None or each < before):
        if last := _ends_soon(loop, _advanced(start, steps, max(distance - _EVEN // 2, 0))):
            return last
    return None


def _even_step(tries: list[State], slot: int) -> Array | None:
    if tries[0].values[slot].dtype == np.bool_:
        return None
    first, *rest = (after.values[slot] - before.values[slot] for before, after in pairwise(tries))
    return np.asarray(first) if all((step == first).all() for step in rest) else None


def _tries_to_a_turn(tries: list[State]) -> int | None:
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


def _advanced(start: State, steps: Mapping[int, Array], count: int) -> State:
    values = list(start.values)
    for slot, step in steps.items():
        values[slot] = values[slot] + step * step.dtype.type(count % 2 ** (8 * step.itemsize))
    return State(values, start.junk, start.local, start.time + count * TRY_TIME, start.places)
