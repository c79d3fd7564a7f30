"""Does a run of independent mma or wmma instructions as one, since numpy's cost is mostly by the call.

They touch only their own warp's registers, so no thread can tell that the later ones were done early.
"""

from collections.abc import Container, Iterator, Sequence

from mmatune.verify.emulator.ops.tensor_core import Multiplication
from mmatune.verify.emulator.ptx.program import Operation

_MOST_REGISTERS = 128  # of results in a run, so that its arrays stay in cache


def join_products(operations: Sequence[Operation], landings: Container[int]) -> None:
    """`landings` are the places that a jump may reach."""
    for (first, *rest), steps in list(_runs(operations, landings)):
        first.step = Multiplication.joined(steps)
        for operation in rest:
            operation.step, operation.quorum = lambda warpgroup, lanes: None, None


def _runs(
    operations: Sequence[Operation], landings: Container[int]
) -> Iterator[tuple[list[Operation], list[Multiplication]]]:
    run: list[Operation] = []
    steps: list[Multiplication] = []
    written: set[int] = set()
    for pc, operation in enumerate(operations):
        step = operation.step if operation.guard is None else None
        if run and not (
            isinstance(step, Multiplication)
            and operation.opcode == run[0].opcode
            and pc not in landings
            and len(written) < _MOST_REGISTERS
            and written.isdisjoint(source.slot for sources in step.sources for source in sources)
        ):
            yield run, steps
            run, steps, written = [], [], set()
        if isinstance(step, Multiplication):
            run.append(operation)
            steps.append(step)
            written.update(destination.slot for destination in step.destinations)
    if run:
        yield run, steps
