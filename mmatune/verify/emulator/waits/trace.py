"""What a cluster's threads did to memory and barriers while a test was failing, so that it can be replayed.

A replay touches nothing. An instruction gets the result that it had for the same operands, and junk, which
stands for an unknown value, if that result kept changing, as a counter in memory does.
"""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from mmatune.verify.emulator.lanes import Lanes
from mmatune.verify.emulator.machine import Warpgroup
from mmatune.verify.emulator.ptx.operands import Destination, all_junk, spread
from mmatune.verify.emulator.ptx.program import Effect, Operation
from mmatune.verify.emulator.storage.memory import Array
from mmatune.verify.emulator.sync.ordering import Places
from mmatune.verify.emulator.waits.state import State

Row = tuple[int, ...]  # a lane, and what some registers hold in it

_SIGHTINGS = 3
_KEPT = 256  # runs of one instruction
_MOST_OPERANDS = 16  # more are a tensor-core instruction's, whose results are not kept


@dataclass(slots=True)
class _Run:
    number: int
    lanes: Lanes
    operands: list[Array]
    results: list[Array] | None = None


class Trace:
    """`count` numbers the instructions that it has noted."""

    def __init__(self) -> None:
        self.count = 0
        self.runs: dict[tuple[Warpgroup, int], deque[_Run]] = defaultdict(lambda: deque(maxlen=_KEPT))
        self._unfinished: dict[Warpgroup, dict[tuple[int, int], _Run]] = defaultdict(dict)
        self._arrivals: dict[tuple[Warpgroup, int, object], tuple[int, State]] = {}

    def note(self, warpgroup: Warpgroup, pc: int, everyone: Lanes, lanes: Lanes) -> None:
        """`everyone` has come to `pc`, and `lanes` pass its guard. Only now are their last results sure to be in."""
        operations, values = warpgroup.device.program.operations, warpgroup.values
        unfinished = self._unfinished[warpgroup]
        for before, bits in [key for key in unfinished if key[1] & everyone.bits]:
            unfinished.pop((before, bits)).results = [values[slot] for slot in operations[before].writes]
        if (operation := operations[pc]).effect is not Effect.PUBLIC or not lanes.bits:
            return
        self.count += 1
        self.runs[warpgroup, pc].append(run := _Run(self.count, lanes, []))
        if len(operation.reads) + len(operation.writes) <= _MOST_OPERANDS:
            run.operands = [values[slot] for slot in operation.reads]
            unfinished[pc, lanes.bits] = run
        if operation.opcode.startswith("bar"):
            number = int(run.operands[0][lanes.index[0]]) if run.operands else None
            barrier = warpgroup.cluster if number is None else (warpgroup.cta, number)
            state = State.of(warpgroup, {pc: everyone.bits})
            self._arrivals[warpgroup, everyone.bits, barrier] = self.count, state

    def partners(self, warpgroup: Warpgroup, lanes: Lanes, since: int) -> list[tuple[Warpgroup, State]]:
        """The threads that have shared a barrier with `lanes`, as they last came to it."""
        recent = {key: state for key, (number, state) in self._arrivals.items() if number > since}
        shared = {barrier for owner, bits, barrier in recent if owner is warpgroup and bits & lanes.bits}
        return [(owner, state) for (owner, _, barrier), state in recent.items() if barrier in shared]


class Replay:
    """One warpgroup's runs after number `since`. A result is known once it has been seen a few times.

    `flags` are those that it has read, other than at `failing`. If it is `live`, they show what they hold now.
    """

    def __init__(self, trace: Trace, warpgroup: Warpgroup, since: int, failing: int | None) -> None:
        self._trace, self._warpgroup, self._since, self._failing = trace, warpgroup, since, failing
        self.flags: dict[tuple[int, bytes], Places] = {}
        self.live = False
        self.after_rare_write = False  # a count in memory may then move, however still it has seemed
        self._rare: dict[int, bool] = {}
        self._tables: dict[int, tuple[int, dict[Row, list[Row]]]] = {}

    def step(self, copy: Warpgroup, pc: int, lanes: Lanes) -> bool:
        """Return false, if that would be something which the lanes have not done yet."""
        operation = copy.device.program.operations[pc]
        ran, table = self._tables.get(pc) or self._tables.setdefault(pc, self._table(pc))
        if lanes.bits & ~ran:
            return False
        if operation.opcode.startswith(("st.", "red.", "atom.")):
            self.after_rare_write |= self._is_rare(pc, lanes) or _is_heartbeat(operation, table)
        if (look := operation.look) and look.places and pc != self._failing:
            key = lanes.bits, look.subject(copy, lanes)
            places = self.flags.get(key) or self.flags.setdefault(key, look.places(copy, lanes))
            if self.live:
                look.show(copy, lanes, places.current())
                return True
        unknown = np.zeros(len(lanes.index), np.bool_)
        for slot in operation.reads:
            unknown |= (junk := copy.junk[slot]) is not None and junk[lanes.index] != 0
        keys = _rows(lanes, [copy.values[slot] for slot in operation.reads])
        seen = [[] if junk else table.get(key, []) for key, junk in zip(keys, unknown, strict=True)]
        if not operation.writes:
            # A store whose value used to repeat, and is now another, may change what the loop loads.
            repeating = {key[0] for key, results in table.items() if len(results) > 1}
            return all(results or key[0] not in repeating for key, results in zip(keys, seen, strict=True))
        unknown[:] = [
            self.after_rare_write or len(each) < _SIGHTINGS or sum(a != b for a, b in pairwise(each[-4:])) > 1
            for each in seen
        ]
        for column, slot in enumerate(operation.writes, 1):
            dtype = copy.values[slot].dtype
            values = np.array([each[-1][column] if each else 0 for each in seen], dtype)
            junk = spread(lanes, all_junk(unknown, dtype))
            Destination(slot, dtype).write(copy, lanes, spread(lanes, values), junk)
        return True

    def _is_rare(self, pc: int, lanes: Lanes) -> bool:
        """Whether the first of these lanes has run it at most half as often as something else."""
        if pc not in self._rare:
            first = lanes.bits & -lanes.bits
            own = ((place, runs) for (who, place), runs in self._trace.runs.items() if who is self._warpgroup)
            counts = Counter(
                place
                for place, runs in own
                for run in runs
                if run.number > self._since and run.lanes.bits & first
            )
            self._rare[pc] = 2 * counts[pc] <= max(counts.values())
        return self._rare[pc]

    def _table(self, pc: int) -> tuple[int, dict[Row, list[Row]]]:
        """The lanes that ran `pc`, and the results that each has had for its operands."""
        ran, table = 0, defaultdict[Row, list[Row]](list)
        for run in self._trace.runs.get((self._warpgroup, pc), ()):
            if run.number > self._since:
                ran |= run.lanes.bits
                if run.results is not None:
                    keys, results = _rows(run.lanes, run.operands), _rows(run.lanes, run.results)
                    for key, result in zip(keys, results, strict=True):
                        table[key].append(result)
        return ran, table


def _is_heartbeat(write: Operation, table: dict[Row, list[Row]]) -> bool:
    """Whether other threads may count the tries by it, and end the wait through any flag."""
    if write.opcode.startswith("st."):
        return not {"volatile", "relaxed", "release"}.isdisjoint(write.opcode.split("."))
    return not write.writes or any(len(set(results)) > 1 for results in table.values())


def _rows(lanes: Lanes, registers: list[Array]) -> list[Row]:
    return list(zip(lanes.index.tolist(), *(each[lanes.index].tolist() for each in registers), strict=True))
