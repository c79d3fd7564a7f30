"""One problem's data on the card, kept between requests."""

import contextlib
from itertools import chain

from mmatune.isa.types import TYPES
from mmatune.problem import Problem
from mmatune.runtime import driver, timer
from mmatune.runtime.buffers import Buffers
from mmatune.runtime.card_lock import locked
from mmatune.runtime.dataset import Dataset
from mmatune.runtime.footprint import NoRoomError, require_room
from mmatune.runtime.utilities import Utilities
from mmatune.runtime.values import Device
from mmatune.verify.operands import random_operands
from mmatune.verify.pattern import pattern_of
from mmatune.verify.probes import probes


def datasets(problem: Problem, seed: int, stream: driver.Stream, utilities: Utilities) -> list[Dataset]:
    """The inputs that are timed, then the probes. They are made on the host, and not yet uploaded."""
    pattern = pattern_of(problem)
    every = chain([random_operands(pattern, seed)], probes(pattern, seed))
    return [Dataset(problem, operands, stream, utilities) for operands in every]


class ProblemData:
    """Every slot holds the `timed` inputs, except while a kernel is checked on one of the `probes`."""

    def __init__(
        self, problem: Problem, device: Device, seed: int, stream: driver.Stream, utilities: Utilities
    ) -> None:
        require_room(problem, driver.free_memory(), device.l2_bytes)
        self.problem, self._stream, pattern = problem, stream, pattern_of(problem)
        self.timed, *self.probes = datasets(problem, seed, stream, utilities)
        with contextlib.ExitStack() as cleanup, locked(device):
            try:
                for dataset in (self.timed, *self.probes):
                    cleanup.callback(dataset.free)
                    dataset.upload()
            except driver.CudaError as error:
                if error.name != "CUDA_ERROR_OUT_OF_MEMORY":
                    raise
                raise NoRoomError(f"the GPU's memory ran out for the references of {problem}") from None
            self.buffers = Buffers(problem, stream, device.l2_bytes)
            cleanup.callback(self.buffers.free)
            self._fill()
            self._cleanup = cleanup.pop_all()
        self.launches = timer.launches_per_graph(problem, device, self.buffers)
        values = "random normal(0, 1)" if TYPES[problem.a].is_float else "random over the type's range"
        is_whole = (pattern.m, pattern.n) == (problem.m, problem.n)
        repeats = "" if is_whole else f", repeating after {pattern.m} rows and {pattern.n} columns"
        self.notes = {
            "data": f"{values}, seed {seed}{repeats}, the same for every kernel and baseline",
            "check": "every element against float64, on the timed inputs and on small integers",
            "rotation": self.buffers.describe(),
        }

    def restore(self) -> None:
        for dataset in (self.timed, *self.probes):
            dataset.upload()
        self._fill()

    def _fill(self) -> None:
        for slot in self.buffers.slots:
            self.timed.write(slot)
        self._stream.wait()

    def free(self) -> None:
        self._cleanup.close()
