"""How much memory a launch moves, and needs. Importing this module does not touch CUDA."""

import math

from mmatune.arithmetic import ceil_div, round_up
from mmatune.errors import InputError
from mmatune.problem import Problem

# Left free for modules, graphs and a baseline's workspace.
_SPARE_FRACTION = 0.1


class NoRoomError(InputError):
    """A problem that does not fit the card's free memory."""


def guard_bytes(problem: Problem) -> int:
    """A row of C, within limits, so that a store to row -1 or row M lands inside. It keeps C aligned."""
    return min(round_up(problem.tensor("c").stride_bytes, 4096), 2**20)


def require_room(problem: Problem, free_bytes: int, l2_bytes: int) -> int:
    """How many copies of its tensors fit, beside a buffer to flush L2. It is an error if none does."""
    needed = problem.total_bytes + 2 * guard_bytes(problem)
    available = max(int(free_bytes * (1 - _SPARE_FRACTION)) - 2 * l2_bytes, 0)
    if needed > available:
        raise NoRoomError(
            f"{problem} needs {needed:,} bytes of GPU memory, and {available:,} are available "
            f"({free_bytes:,} are free, and timing keeps the rest for itself)"
        )
    return available // needed


def touched_bytes(problem: Problem) -> int:
    """One pass over the inputs and the output. The padding of rows takes no part."""
    return sum(
        ceil_div(
            problem.tensor(t).copies
            * math.prod(problem.tensor(t).stored_shape)
            * problem.tensor(t).dtype.bits,
            8,
        )
        for t in problem.tensors
    )
