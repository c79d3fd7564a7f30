"""What the foreman and a hand say to each other. The two take turns, and the foreman speaks first."""

import copyreg
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import msgspec

from mmatune.config import Config
from mmatune.errors import MmatuneError
from mmatune.launch import Kernel
from mmatune.problem import Problem
from mmatune.records import Result, Target, Trial
from mmatune.runtime.machine import Machine
from mmatune.search.study import Budget
from mmatune.tune.request import SearchRequest


def _pickled(problem: Problem) -> tuple[partial[Problem], tuple[()]]:
    """A search is known by its problem's JSON, which leaves out a default but not an unpickled copy of one."""
    return partial(Problem, **msgspec.to_builtins(problem)), ()


copyreg.pickle(Problem, _pickled)


@dataclass(frozen=True)
class Hire:
    """With no `cards`, the hand finds its own, of the model `wanted` if that is given.

    `inputs` has the name and bytes of each of the user's data files, by a request's `inputs`.
    """

    cards: tuple[Machine, ...]
    wanted: str | None
    problems: tuple[Problem, ...]
    seed: int
    kernel_limit_s: float
    inputs: dict[str, list[tuple[str, bytes]]]


@dataclass(frozen=True)
class Assignment:
    """`first` are the trials that a lost hand left unfinished."""

    request: SearchRequest
    budget: Budget
    cublas: bool
    retry_failed: bool
    first: tuple[Config, ...]


@dataclass(frozen=True)
class Ready:
    machine: Machine
    target: Target


@dataclass(frozen=True)
class StoreCall:
    """A method of the foreman's `Store`. The reply is what it returns."""

    method: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


@dataclass(frozen=True)
class Trying:
    """What is to blame if the hand dies before it records a trial of this config."""

    config: Config


@dataclass(frozen=True)
class Won:
    result: Result
    kernel: Kernel


@dataclass(frozen=True)
class Report:
    """A hand's turn: the trials and notices since its last, and what it waits for a reply to."""

    trials: tuple[Trial, ...]
    notices: tuple[str, ...]
    subject: Ready | StoreCall | Trying | Won | MmatuneError


class LostError(Exception):
    """The hand's process has gone."""


class Link(Protocol):
    """The foreman's way to one hand."""

    name: str

    def exchange(self, message: object) -> Report:
        """Raises `LostError`, or a `ToolError` if the hand is unfit."""

    def kill(self) -> None:
        """End the hand, and so any `exchange` that another thread is in."""

    def close(self) -> None: ...
