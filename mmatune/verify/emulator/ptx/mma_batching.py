"""Does a run of independent mma or wmma instructions as one, since numpy's cost is mostly by the call.

They touch only their own warp's registers, so no thread can tell that the later ones were done early.
"""

from collections.abc import Container, Sequence

from mmatune.verify.emulator.ops.tensor_core import Multiplication
from mmatune.verify.emulator.ptx.program import Operation

_MOST_REGISTERS = 128  # of results in a run, so that its arrays stay in cache


def join_products(operations: Sequence[Operation], landings: Container[int]) -> None:
    """`landings` are the places that a jump may reach."""
    runs: list[list[tuple[Operation, Multiplication]]] = []
    written, follows = set[int](), -1
    for pc, operation in enumerate(operations):
        if not isinstance(step := operation.step, Multiplication) or operation.guard is not None:
            continue
        if (
            pc != follows
            or pc in landings
            or operation.opcode != operations[pc - 1].opcode
            or len(written) >= _MOST_REGISTERS
            or not written.isdisjoint(operation.reads)
        ):
            runs.append([])
            written = set()
        runs[-1].append((operation, step))
        written.update(operation.writes)
        follows = pc + 1
    for run in runs:
        (first, *rest), steps = zip(*run, strict=True)
        first.step = Multiplication.joined(steps)
        for operation in rest:
            operation.step, operation.quorum = lambda warpgroup, lanes: None, None
