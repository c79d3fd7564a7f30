"""Why a stored search ended where it did: its progress, its knobs and its runners-up."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmatune.analysis.effects import Effects, knob_effects
from mmatune.arithmetic import ceil_div
from mmatune.config import Config
from mmatune.records import Result
from mmatune.store import Store
from mmatune.store.database import StoredSearch
from mmatune.store.queries import Run, TimedTrials, history

CLOSE = 0.01  # of the best time
_STEPS, _SAMPLE, _RUNNERS_UP = 100, 300, 5


@dataclass(frozen=True)
class Step:
    trial: int
    time_us: float
    config: Config


@dataclass(frozen=True)
class Convergence:
    """`steps` are the trials that beat all before them, or the largest such gains. `sample` is of all trials."""

    total: int
    steps: Sequence[Step]
    close_at: int  # the first trial within CLOSE of the best
    sample: Sequence[Step]


@dataclass(frozen=True)
class RunnerUp:
    """`tied` is null for a prediction."""

    config: Config
    time_us: float
    tied: bool | None


@dataclass(frozen=True)
class Insight:
    """It has `runners_up` until its `result` has leaders."""

    run: Run
    result: Result | None
    convergence: Convergence | None
    effects: Effects
    runners_up: Sequence[RunnerUp]


def insights(db: Path, searches: Sequence[tuple[StoredSearch, Run]]) -> Iterator[Insight]:
    with Store(db) as store:
        for search, run in searches:
            # A range's trials lie at many M, so one's time says nothing against another's.
            trials = (
                TimedTrials(run.trials, (), (), (), ()) if search.problem.m_min else history(store, search.id)
            )
            others = [] if search.result else _next_best(trials, run)
            yield Insight(run, search.result, convergence_of(trials), knob_effects(trials), others)


def convergence_of(trials: TimedTrials) -> Convergence | None:
    if not trials.configs:
        return None
    best = np.minimum.accumulate(trials.times_us)

    def step(index: int) -> Step:
        return Step(trials.numbers[index], trials.times_us[index], trials.configs[index])

    steps = [step(int(index)) for index in np.flatnonzero(np.append(True, best[1:] < best[:-1]))]
    close = int(np.argmax(best <= best[-1] * (1 + CLOSE)))
    sample = [step(index) for index in range(0, len(best), ceil_div(len(best), _SAMPLE))]
    return Convergence(trials.total, largest_gains(steps, _STEPS), trials.numbers[close], sample)


def largest_gains(steps: Sequence[Step], most: int) -> Sequence[Step]:
    """The first and the last always stay."""
    if len(steps) <= most:
        return steps
    inner = heapq.nsmallest(
        most - 2, range(1, len(steps) - 1), lambda i: steps[i].time_us / steps[i - 1].time_us
    )
    return [steps[0], *(steps[index] for index in sorted(inner)), steps[-1]]


def overlap(
    time_us: float, spread_us: float | None, other_us: float, other_spread_us: float | None
) -> bool | None:
    """Whether the interquartile ranges of two timings meet. It is all that judges times from separate runs."""
    if spread_us is None or other_spread_us is None:
        return None
    return abs(time_us - other_us) <= (spread_us + other_spread_us) / 2


def _next_best(trials: TimedTrials, run: Run) -> list[RunnerUp]:
    if run.time_us is None:
        return []
    fastest = heapq.nsmallest(_RUNNERS_UP + 1, range(len(trials.configs)), trials.times_us.__getitem__)
    others = []
    for index in fastest:
        config, time_us = trials.configs[index], trials.times_us[index]
        if config != run.config:
            tied = overlap(time_us, trials.spreads_us[index], run.time_us, run.spread_us)
            others.append(RunnerUp(config, time_us, tied))
    return others[:_RUNNERS_UP]
