"""What happens in a run, as one stream. The database, the progress bar and the logs each listen to it.

A search's own events come in the order of their classes here, and those of several searches may interleave.
One that moves to another worker starts again from `SearchStarted`.
"""

from collections.abc import Callable
from dataclasses import dataclass

from mmatune.config import Config
from mmatune.errors import MmatuneError, notice
from mmatune.launch import Kernel
from mmatune.problem import Problem
from mmatune.records import Result, Trial
from mmatune.store import Store
from mmatune.tuning.job import Budget


@dataclass(frozen=True)
class SearchStarted:
    problem: Problem
    budget: Budget
    measured: bool


@dataclass(frozen=True)
class TrialsLoaded:
    """`search` is its row in the database, and `trials` are those that it resumes from."""

    problem: Problem
    search: int
    trials: tuple[Trial, ...]


@dataclass(frozen=True)
class TrialStarted:
    problem: Problem
    config: Config


@dataclass(frozen=True)
class TrialEnded:
    """An illegal proposal ends without having started."""

    problem: Problem
    trial: Trial


@dataclass(frozen=True)
class TrialRevised:
    """The finals have learnt more of a trial: its registers, or that it fails."""

    problem: Problem
    trial: Trial


@dataclass(frozen=True)
class Won:
    """`kernels` are the leaders', the winner's first. A result that is `reused` is in the database already."""

    result: Result
    kernels: tuple[Kernel, ...]
    reused: bool = False


@dataclass(frozen=True)
class Failed:
    """The search has no answer, and the others go on."""

    problem: Problem
    error: MmatuneError


@dataclass(frozen=True)
class Notice:
    """A mishap that the work survives. It alone may come from any thread."""

    text: str


Event = SearchStarted | TrialsLoaded | TrialStarted | TrialEnded | TrialRevised | Won | Failed | Notice
Listener = Callable[[Event], None]


def fan_out(*listeners: Listener) -> Listener:
    def emit(event: Event) -> None:
        for listener in listeners:
            listener(event)

    return emit


def print_notices(event: Event) -> None:
    if isinstance(event, Notice):
        notice(event.text)


class Recorder:
    """The listener that writes trials and winners to the database."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._measured: dict[Problem, bool] = {}
        self._searches: dict[Problem, int] = {}

    def __call__(self, event: Event) -> None:
        match event:
            case SearchStarted(problem, _, measured):
                self._measured[problem] = measured
            case TrialsLoaded(problem, search):
                self._searches[problem] = search
            case TrialEnded(problem, trial) | TrialRevised(problem, trial):
                self._store.record(self._searches[problem], self._measured[problem], trial)
            case Won(result, kernels, reused=False):
                self._store.finish(self._searches[result.problem], result, kernels)
