"""A problem's memory on the card: copies of its tensors to rotate through, with guard bands around C."""

from dataclasses import dataclass

import numpy as np

from mmatune.arithmetic import ceil_div
from mmatune.isa.types import TYPES
from mmatune.problem import Problem
from mmatune.runtime import driver
from mmatune.runtime.driver import CudaError, Stream
from mmatune.runtime.footprint import NoRoomError, guard_bytes, require_room, touched_bytes

# Each slot needs its own tensor maps and a node in the graph, which cost host time for every candidate.
MAX_SLOTS = 256


@dataclass(frozen=True)
class Slot:
    """The addresses of one copy of the problem. A tensor that it lacks is at 0."""

    a: int
    b: int
    c: int
    addend: int = 0
    bias: int = 0
    scale_a: int = 0
    scale_b: int = 0

    def address(self, tensor: str) -> int:
        return int(getattr(self, tensor))


def slots_to_evict(problem: Problem, l2_bytes: int) -> int:
    """How many slots put twice the size of L2 between two uses of any one of them."""
    return 1 + ceil_div(2 * l2_bytes, touched_bytes(problem))


def poison_byte(problem: Problem) -> int:
    """All ones is a NaN in every float type. As an integer it would be a likely result."""
    return 0xFF if TYPES[problem.out].is_float else 0x80


class Buffers:
    """Slots whose inputs are the caller's to write. With `l2_bytes` of 0 there is one slot."""

    def __init__(self, problem: Problem, stream: Stream, l2_bytes: int) -> None:
        self.problem = problem
        self._stream = stream
        self._guard = guard_bytes(problem)
        self._allocations: list[int] = []
        wanted = slots_to_evict(problem, l2_bytes)
        count = min(wanted, MAX_SLOTS, require_room(problem, driver.free_memory(), l2_bytes))
        # Where rotation alone cannot clear L2, a scratch buffer is overwritten before every sample.
        self.flush_bytes = 2 * l2_bytes if count < wanted else 0
        try:
            self._scratch = self._allocate(self.flush_bytes) if self.flush_bytes else 0
            self.slots = [self._allocate_slot() for _ in range(count)]
        except CudaError as error:
            if error.name != "CUDA_ERROR_OUT_OF_MEMORY":
                raise
            self.free()
            needed = count * (problem.total_bytes + 2 * self._guard) + self.flush_bytes
            raise NoRoomError(f"{problem} needs {needed:,} bytes of GPU memory, and they ran out") from None

    def _allocate(self, nbytes: int) -> int:
        self._allocations.append(driver.allocate(nbytes))
        return self._allocations[-1]

    def _allocate_slot(self) -> Slot:
        inputs = {
            tensor: self._allocate(self.problem.tensor(tensor).nbytes) for tensor in self.problem.inputs
        }
        return Slot(
            c=self._allocate(self.problem.tensor("c").nbytes + 2 * self._guard) + self._guard, **inputs
        )

    def poison(self, slot: Slot) -> None:
        """Fill C, its padding and its guard bands, so that nothing left by an earlier kernel can pass a check."""
        self._stream.fill(
            slot.c - self._guard, poison_byte(self.problem), self.problem.tensor("c").nbytes + 2 * self._guard
        )

    def flush_l2(self) -> None:
        if self.flush_bytes:
            self._stream.fill(self._scratch, 0, self.flush_bytes)

    def guard_damage(self, slot: Slot) -> str | None:
        """Where a kernel wrote outside C, if it did."""
        band = np.empty(self._guard, np.uint8)
        starts = {"before": slot.c - self._guard, "after": slot.c + self.problem.tensor("c").nbytes}
        for side, start in starts.items():
            self._stream.download(band, start)
            if changed := np.count_nonzero(band != poison_byte(self.problem)):
                return f"{changed} bytes {side} the output were overwritten"
        return None

    def free(self) -> None:
        while self._allocations:
            driver.free(self._allocations.pop())

    def describe(self) -> str:
        total = len(self.slots) * self.problem.total_bytes
        text = f"{len(self.slots)} copies of the inputs and the output in turn, {total:,} bytes in all"
        return f"{text}; L2 is overwritten before each sample" if self.flush_bytes else text
