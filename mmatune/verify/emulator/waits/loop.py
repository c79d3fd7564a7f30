"""Runs a waiting loop on a copy of its threads' registers, as if its test kept failing."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mmatune.verify.emulator.findings import KernelFaultError
from mmatune.verify.emulator.lanes import WARP_BITS, Lanes, lanes_of
from mmatune.verify.emulator.machine import Warpgroup
from mmatune.verify.emulator.ptx.control_flow import must_abort
from mmatune.verify.emulator.ptx.operands import all_junk, guarded
from mmatune.verify.emulator.ptx.program import Effect, Jump, Operation
from mmatune.verify.emulator.storage.memory import Array
from mmatune.verify.emulator.waits.state import State
from mmatune.verify.emulator.waits.trace import Replay

TRY_TIME = 2**10  # on the timers
_STEPS = 500  # in one try that works on registers alone
_REPLAYED_STEPS = 5000
_INTEGER_TYPES = tuple(f".{kind}{bits}" for kind in "bsu" for bits in (16, 32, 64))


@dataclass(frozen=True)
class FailingTest:
    """`others` are the warpgroup's other runnable lanes, by pc, which join in if a warp's paths meet."""

    warpgroup: Warpgroup
    pc: int
    lanes: Lanes
    subject: bytes
    outcome: Array
    others: Mapping[int, int]


class Loop:
    """The threads of `first`, which stand at the test or at a barrier of its loop.

    They leave the loop when they come to anything that is not private to them, unless `replay` has it.
    """

    def __init__(
        self, test: FailingTest, warpgroup: Warpgroup, first: State, replay: Replay | None = None
    ) -> None:
        self.first, self._head, self._test, self._replay = first, min(first.places), test, replay
        self._program, self._copy = warpgroup.device.program, copy.copy(warpgroup)
        self._copy.speculative = True
        self._has_the_test = warpgroup is test.warpgroup
        self._steps = _REPLAYED_STEPS if replay else _STEPS
        self._looks = 0
        self._ran: set[int] = set()
        self.gave_up = self.reads_a_timer = self.masks = False
        self.written: set[int] = set()
        self.divisors: set[int] = set()

    def run(self, start: State) -> State | None:
        """Fail the test once. Return the next try, or None if there is none: then they `gave_up`, or trapped."""
        start.restore(self._copy)
        places, self.gave_up = dict(start.places), True
        for count in range(self._steps):
            operation = self._program.operations[pc := self._next(places)]
            try:
                lanes = guarded(self._copy, operation, lanes_of(places[pc]))
                if count and pc == self._head and (not operation.look or self._is_retry(operation, lanes)):
                    self._copy.time += TRY_TIME
                    return State.of(self._copy, places)
                self._ran.add(pc)
                if lanes.bits:
                    self._observe(start, pc, lanes)
                if not self._step(places, pc, lanes):
                    self.gave_up = not (self._traps(pc) and self._has_waited)
                    break
            except KernelFaultError:  # for the real run to report
                break
        return None

    @cached_property
    def may_leave(self) -> bool:
        """Whether some way out needs no success and does not end in a trap, whatever the number of tries.

        What differs from one try to the next becomes junk, as do the timers, and a guard of junk goes both ways.
        """
        todo, seen = [self.first], dict[object, State]()
        for _ in range(8 * self._steps):
            if not todo:
                return False
            state = todo.pop()
            operation = self._program.operations[pc := self._next(places := dict(state.places))]
            if operation.guard is not None or operation.targets:
                known = seen.get(
                    key := (frozenset(places.items()), self._replay and self._replay.after_rare_write)
                )
                seen[key] = state = known.widened(state, self.written) if known else state
                if state is known:
                    continue
            try:
                for lanes in self._each_way(state, operation, lanes_of(places[pc])):
                    if self._step(after := dict(places), pc, lanes):
                        for slot in operation.writes if operation.effect is Effect.TIMER else ():
                            self._copy.junk[slot] = all_junk(lanes.mask, state.values[slot].dtype)
                        todo.append(State.of(self._copy, after))
                    elif not self._traps(pc):
                        return True
            except KernelFaultError:
                break
        return True

    def steers(self, pcs: Iterable[int]) -> bool:
        """Whether a result of those instructions may reach a branch, or any other guard, of the loop."""
        operations = self._program.operations
        ran, reached = [operations[pc] for pc in self._ran], set[int]()
        new = {slot for pc in pcs for slot in operations[pc].writes}
        while new:
            reached |= new
            new = {slot for each in ran if not new.isdisjoint(each.reads) for slot in each.writes} - reached
        return any(each.guard in reached or (each.targets and reached & {*each.reads}) for each in ran)

    def _each_way(self, state: State, operation: Operation, lanes: Lanes) -> Iterator[Lanes]:
        """Those of `lanes` that may pass the guard, each time with the copy in `state`."""
        guard = operation.guard
        junk = None if guard is None else state.junk[guard]
        for guess in (False, True) if junk is not None and junk[lanes.index].any() else (False,):
            state.restore(self._copy)
            if guard is not None and junk is not None:
                self._copy.values[guard] = np.where(junk & lanes.mask, guess, state.values[guard])
                self._copy.junk[guard] = junk & ~lanes.mask
            yield guarded(self._copy, operation, lanes)

    def _traps(self, pc: int) -> bool:
        return self._program.operations[pc].effect is Effect.ABORT or must_abort(self._program, pc)

    @property
    def _has_waited(self) -> bool:
        """A trap after one look is no timeout, unless that look has a time limit of its own."""
        test = self._program.operations[self._test.pc]
        return bool(self._replay) or self._looks > 1 or "try_wait" in test.opcode

    def _is_retry(self, operation: Operation, lanes: Lanes) -> bool:
        test, look = self._test, operation.look
        return bool(
            look
            and self._has_the_test
            and lanes.bits == test.lanes.bits
            and look.subject(self._copy, lanes) == test.subject
        )

    def _next(self, places: dict[int, int]) -> int:
        pc = min(places)
        others = self._test.others.get(pc, 0) & ~sum(places.values()) if self._has_the_test else 0
        if any(places[pc] & warp and others & warp for warp in WARP_BITS):
            places[pc] |= others
        return pc

    def _observe(self, this: State, pc: int, lanes: Lanes) -> None:
        """Keep what tells at which try a branch may turn."""
        operation, values = self._program.operations[pc], self._copy.values
        operands = [values[slot][lanes.index] for slot in operation.reads]
        is_linear = operation.opcode.startswith(("add.", "sub.", "mov.", "setp."))
        is_linear &= operation.opcode.endswith(_INTEGER_TYPES)
        if is_linear and operation.opcode.startswith("setp."):
            this.compared[pc] = operands[0][:1], operands[1][:1]
            is_linear = all((side == side[0]).all() for side in operands[:2])  # other lanes may turn sooner
        if not is_linear and operation.effect is Effect.PRIVATE:
            this.operands[pc] = b"".join(operand.tobytes() for operand in operands)
        if operation.opcode.startswith(("rem.", "div.u", "div.s")):
            self.divisors.add(int(operands[1][0]) or 1)
        self.masks |= operation.opcode.startswith(("and.b", "bfe.", "rem."))
        self.reads_a_timer |= operation.effect is Effect.TIMER

    def _step(self, places: dict[int, int], pc: int, lanes: Lanes) -> bool:
        """Move the threads at `pc`, of whom `lanes` pass its guard. Return false if they leave the loop there."""
        operation, flow = self._program.operations[pc], None
        self.written.update(operation.writes)
        if not lanes.bits:
            pass
        elif operation.look and self._is_retry(operation, lanes):
            self._looks += 1
            operation.look.show(self._copy, lanes, self._test.outcome)
        elif operation.effect is Effect.PUBLIC:
            if not (self._replay and self._replay.step(self._copy, pc, lanes)):
                return False
        elif operation.effect in (Effect.EXIT, Effect.ABORT) or (
            operation.quorum and operation.quorum(self._copy, lanes)
        ):
            return False
        elif operation.effect is not Effect.ORDER:
            flow = operation.step(self._copy, lanes)
        jumps = [(bits, target.pc) for bits, target in flow.branches] if isinstance(flow, Jump) else []
        for bits, place in [*jumps, (places.pop(pc) - sum(bits for bits, _ in jumps), pc + 1)]:
            if bits:
                places[place] = places.get(place, 0) | bits
        return True
