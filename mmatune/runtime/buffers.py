"""A problem's memory on the card: copies of A, B and C to rotate through, with guard bands around C."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmatune.errors import InputError
from mmatune.isa.types import TYPES
from mmatune.problem import Problem
from mmatune.runtime import driver
from mmatune.runtime.driver import Bytes, CudaError, Stream

# Each slot needs its own tensor maps and a node in the graph, which cost host time for every candidate.
MAX_SLOTS = 256
# Left free for modules, graphs and a baseline's workspace.
_SPARE_FRACTION = 0.1


@dataclass(frozen=True)
class Slot:
    """The addresses of one copy of the problem."""

    a: int
    b: int
    c: int


def data_bytes(problem: Problem) -> int:
    return sum(problem.nbytes(tensor) for tensor in "abc")


def slots_to_evict(problem: Problem, l2_bytes: int) -> int:
    """How many slots put twice the size of L2 between two uses of any one of them."""
    return 1 + -(-2 * l2_bytes // data_bytes(problem))


def guard_bytes(problem: Problem) -> int:
    """A row of C, within limits, so that a store to row -1 or row M lands inside. It keeps C aligned."""
    row = problem.n * TYPES[problem.out].size
    return min(-(-row // 4096) * 4096, 2**20)


def require_room(problem: Problem, l2_bytes: int) -> int:
    """How many slots fit the card's free memory, beside a buffer to flush L2. It is an error if none does."""
    needed = data_bytes(problem) + 2 * guard_bytes(problem)
    available = max(int(driver.free_memory() * (1 - _SPARE_FRACTION)) - 2 * l2_bytes, 0)
    if needed > available:
        raise InputError(f"{problem} needs {needed:,} bytes of GPU memory, and {available:,} are available")
    return available // needed


class Buffers:
    """Slots that all hold the same A and B. With `l2_bytes` of 0 there is one slot."""

    def __init__(
        self, problem: Problem, a: NDArray[Any], b: NDArray[Any], stream: Stream, l2_bytes: int
    ) -> None:
        """`a` and `b` are C-contiguous, as they lie in memory."""
        self.problem = problem
        # All ones is a NaN in every float type. As an integer it would be a likely result.
        self.poison_byte = 0xFF if TYPES[problem.out].is_float else 0x80
        self._inputs = a, b
        self._stream = stream
        self._guard = guard_bytes(problem)
        self._allocations: list[int] = []
        wanted = slots_to_evict(problem, l2_bytes)
        count = min(wanted, MAX_SLOTS, require_room(problem, l2_bytes))
        # Where rotation alone cannot clear L2, a scratch buffer is overwritten before every sample.
        self.flush_bytes = 2 * l2_bytes if count < wanted else 0
        try:
            self._scratch = self._allocate(self.flush_bytes) if self.flush_bytes else 0
            self.slots = [self._allocate_slot() for _ in range(count)]
        except CudaError as error:
            if error.name != "CUDA_ERROR_OUT_OF_MEMORY":
                raise
            self.free()
            needed = count * (data_bytes(problem) + 2 * self._guard) + self.flush_bytes
            raise InputError(f"{problem} needs {needed:,} bytes of GPU memory, and they ran out") from None
        self.write_inputs()

    def _allocate(self, nbytes: int) -> int:
        self._allocations.append(driver.allocate(nbytes))
        return self._allocations[-1]

    def _allocate_slot(self) -> Slot:
        a, b, c = (self.problem.nbytes(tensor) for tensor in "abc")
        return Slot(self._allocate(a), self._allocate(b), self._allocate(c + 2 * self._guard) + self._guard)

    def write_inputs(self) -> None:
        a, b = self._inputs
        first, *others = self.slots
        self._stream.upload(first.a, a)
        self._stream.upload(first.b, b)
        for slot in others:
            self._stream.copy(slot.a, first.a, a.nbytes)
            self._stream.copy(slot.b, first.b, b.nbytes)
        self._stream.wait()

    def clear_a(self, slot: Slot) -> None:
        self._stream.fill(slot.a, 0, self.problem.nbytes("a"))

    def restore_a(self, slot: Slot) -> None:
        if slot == self.slots[0]:
            self._stream.upload(slot.a, self._inputs[0])
        else:
            self._stream.copy(slot.a, self.slots[0].a, self.problem.nbytes("a"))

    def poison(self, slot: Slot) -> None:
        """Fill C and its guard bands, so that nothing left by an earlier kernel can pass a check."""
        self._stream.fill(slot.c - self._guard, self.poison_byte, self.problem.nbytes("c") + 2 * self._guard)

    def flush_l2(self) -> None:
        if self.flush_bytes:
            self._stream.fill(self._scratch, 0, self.flush_bytes)

    def guard_damage(self, slot: Slot) -> str | None:
        """Where a kernel wrote outside C, if it did."""
        band = np.empty(self._guard, np.uint8)
        starts = {"before": slot.c - self._guard, "after": slot.c + self.problem.nbytes("c")}
        for side, start in starts.items():
            self._stream.download(band, start)
            if changed := np.count_nonzero(band != self.poison_byte):
                return f"{changed} bytes {side} the output were overwritten"
        return None

    def read_output(self, slot: Slot, staging: Bytes) -> Iterator[tuple[int, NDArray[Any]]]:
        """C in blocks of whole rows, each with its first row's number. The next block overwrites it."""
        storage = TYPES[self.problem.out].storage
        row_bytes = self.problem.n * storage.itemsize
        if staging.size < row_bytes:
            staging = np.empty(row_bytes, np.uint8)
        step = staging.size // row_bytes
        for first in range(0, self.problem.m, step):
            block = staging[: min(step, self.problem.m - first) * row_bytes]
            self._stream.download(block, slot.c + first * row_bytes)
            yield first, block.view(storage).reshape(-1, self.problem.n)

    def output_is_zero(self, slot: Slot, staging: Bytes) -> bool:
        # The shift drops the sign, since -0 is as right as +0. Comparing narrow floats would be slow.
        shift = int(TYPES[self.problem.out].is_float)
        blocks = self.read_output(slot, staging)
        return not any((block.view(f"u{block.itemsize}") << shift).any() for _, block in blocks)

    def free(self) -> None:
        while self._allocations:
            driver.free(self._allocations.pop())

    def describe(self) -> str:
        total = len(self.slots) * data_bytes(self.problem)
        text = f"{len(self.slots)} copies of A, B and C in turn, {total:,} bytes in all"
        return f"{text}; L2 is overwritten before each sample" if self.flush_bytes else text
