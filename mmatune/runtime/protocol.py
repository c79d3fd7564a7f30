"""The messages between a `Card` and its worker. They are pickled, over a private socket pair."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from mmatune.launch import Kernel
from mmatune.problem import Problem
from mmatune.runtime.values import Device, Failure

# A kernel's place in the request, or a baseline's name.
Who = int | str


@dataclass(frozen=True)
class Start:
    device: Device
    seed: int


@dataclass(frozen=True)
class Measure:
    kernel: Kernel
    best_us: float | None


@dataclass(frozen=True)
class Race:
    """An interleaved final."""

    problem: Problem
    kernels: dict[int, Kernel]
    baselines: tuple[str, ...]


@dataclass(frozen=True)
class Run:
    kernel: Kernel
    operands: dict[str, NDArray[Any]]


@dataclass(frozen=True)
class FreeBytes:
    """Asks for the memory that a new problem could have."""


@dataclass(frozen=True)
class Overlaps:
    """Asks whether a baseline uses programmatic dependent launch."""

    problem: Problem
    baselines: tuple[str, ...]


@dataclass(frozen=True)
class Clusters:
    """Asks how many clusters fit."""


Request = Start | Measure | Race | Run | FreeBytes | Overlaps | Clusters


@dataclass(frozen=True)
class Status:
    """Who is to blame if the worker dies now, and what of theirs is running under the time limit."""

    who: Who | None
    running: str | None = None


@dataclass(frozen=True)
class Lost:
    """A contender took the worker down, and the rest of the request with it."""

    who: Who
    failure: Failure
