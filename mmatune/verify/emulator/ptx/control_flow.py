"""Where control can go from a place in the code, whatever the registers hold."""

from collections.abc import Iterator, Sequence

from mmatune.verify.emulator.ptx.program import Effect, Operation, Program


def reachable(operations: Sequence[Operation], start: int) -> Iterator[Operation]:
    seen, todo = set[int](), [start]
    while todo:
        if (pc := todo.pop()) in seen:
            continue
        seen.add(pc)
        yield (operation := operations[pc])
        todo += [target.pc for target in operation.targets]
        if operation.guard is not None or operation.effect not in (Effect.JUMP, Effect.EXIT, Effect.ABORT):
            todo.append(pc + 1)


def must_abort(program: Program, start: int) -> bool:
    """Whether a trap, an assertion or a printf lies on every way to the kernel's end."""
    if start not in program.doomed:
        program.doomed[start] = all(
            each.effect is not Effect.EXIT for each in reachable(program.operations, start)
        )
    return program.doomed[start]


def retries_at_once(operations: Sequence[Operation], test: int, result: int) -> bool:
    """Whether, with the predicate `result` false, nothing but branches lead from the test back to it."""
    pc, seen = test + 1, set[int]()
    while pc not in seen and pc != test:
        seen.add(pc)
        operation = operations[pc]
        if operation.guard == result and not operation.guard_negated:
            pc += 1
        elif operation.guard in (None, result) and len(operation.targets) == 1:
            pc = operation.targets[0].pc
        else:
            return False
    return pc == test
