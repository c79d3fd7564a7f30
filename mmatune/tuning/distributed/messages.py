"""What the coordinator and a worker say to each other. They take turns, and the coordinator speaks first.

It sends a `Setup`, and then a `Job` whenever the worker has none. The worker sends a `Report`.
"""

import copyreg
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import msgspec

from mmatune.options import DEFAULT_SAMPLER
from mmatune.problem import Problem
from mmatune.records import Target
from mmatune.runtime.machine import Machine
from mmatune.tuning.events import Event, Notice


def _pickled(problem: Problem) -> tuple[partial[Problem], tuple[()]]:
    """A search is known by its problem's JSON, which leaves out a default but not an unpickled copy of one."""
    return partial(Problem, **msgspec.to_builtins(problem)), ()


copyreg.pickle(Problem, _pickled)


@dataclass(frozen=True)
class Setup:
    """With no `cards`, the worker finds its own, of the model `wanted` if that is given.

    `inputs` has the name and bytes of each of the user's data files, by a request's `inputs`.
    """

    wanted: str | None
    problems: tuple[Problem, ...]
    seed: int
    kernel_limit_s: float
    sampler: str = DEFAULT_SAMPLER
    cards: tuple[Machine, ...] = ()
    inputs: dict[str, list[tuple[str, bytes]]] = field(default_factory=dict)


@dataclass(frozen=True)
class Ready:
    machine: Machine
    target: Target


@dataclass(frozen=True)
class StoreCall:
    """A method of the coordinator's `Store`. The reply is what it returns."""

    method: str
    arguments: tuple[Any, ...]


Subject = Ready | StoreCall | Event | Exception


@dataclass(frozen=True)
class Report:
    """A worker's turn: what it waits for a reply to, and the notices since its last turn."""

    subject: Subject
    notices: tuple[Notice, ...] = ()


class LostError(Exception):
    """The worker's process has gone."""


class Link(Protocol):
    """The coordinator's way to one worker."""

    name: str

    def exchange(self, message: object) -> Report:
        """Raises `LostError`, or a `ToolError` if the worker is unfit."""

    def kill(self) -> None:
        """End the worker, and so any `exchange` that another thread is in."""

    def close(self) -> None: ...
