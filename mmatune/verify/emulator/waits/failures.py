"""A test that could have failed orders nothing unless its result is obeyed.

A test is a wait on an mbarrier, or an atomic or volatile read. It could have failed if nothing orders it
after what it sees. It is then given each earlier outcome on which its threads would do anything but retry,
and whatever they do next meets the race detector without the order that success would have given.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from mmatune.verify.emulator.findings import Schedule
from mmatune.verify.emulator.lanes import Lanes
from mmatune.verify.emulator.machine import Warpgroup
from mmatune.verify.emulator.ptx.program import Ages, Doubt, Poll
from mmatune.verify.emulator.waits.lookahead import Try, last_try

_FAILURES = 32  # in a row, in a loop that does more than wait and so cannot be run ahead


@dataclass
class _Failures:
    """Those that one set of lanes has been given since it last saw the truth."""

    line: int = 0
    count: int = 0
    given: set[tuple[int, bytes]] = field(default_factory=set)


class Doubts:
    """For one cluster."""

    def __init__(self) -> None:
        self._open: dict[tuple[Warpgroup, int, bytes], _Failures] = {}

    def resolve(
        self, doubt: Doubt, warpgroup: Warpgroup, now: Try, pc: int, lanes: Lanes, others: Mapping[int, int]
    ) -> Try | Poll | None:
        """Finish the test at `pc`, or return a later try of its loop, at which to run it instead."""
        device, operation = warpgroup.device, warpgroup.device.program.operations[pc]
        assert operation.look
        key = warpgroup, lanes.bits, operation.look.subject(warpgroup, lanes)
        failures = self._open.pop(key, _Failures())
        if failures.count >= _FAILURES:
            device.patient.add(pc)
        # In a kernel that can trap, more than one might be a timeout.
        most = 1 if device.program.may_abort or pc in device.patient else _FAILURES
        for ages in _earlier(doubt.ages) if device.schedule is not Schedule.PROMPT else ():
            outcome = doubt.outcome(ages)
            if failures.count >= most and (pc, outcome.tobytes()) in failures.given:
                continue
            if (last := last_try(warpgroup, now, pc, lanes, outcome, others)) is None:
                continue
            self._open[key], warpgroup.doubted = failures, True
            device.suspect(Schedule.PROMPT)
            device.changes += 1
            if last is not now:
                return last
            failures.line, failures.count = operation.line, failures.count + 1
            failures.given.add((pc, outcome.tobytes()))
            return doubt.finish(ages)
        return doubt.finish((0,) * len(doubt.ages))

    def words(self) -> str:
        """To end the message of a fault."""
        if not (lines := sorted({failures.line for failures in self._open.values()})):
            return ""
        listed = " and ".join(map(str, lines[:3]))
        return f". The test at line {listed} can fail on a card, so it was made to fail here"


def _earlier(oldest: Sequence[int]) -> Iterator[Ages]:
    """Every part of a test late by ever less, and then the first and last parts late alone."""
    for age in range(max(oldest, default=0), 0, -1):
        yield tuple(min(age, most) for most in oldest)
    if len(late := [part for part, most in enumerate(oldest) if most]) > 1:
        for chosen in (late[0], late[-1]):
            yield tuple(most * (part == chosen) for part, most in enumerate(oldest))
