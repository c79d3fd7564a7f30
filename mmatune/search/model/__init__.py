"""The analytic cost model. Its times are predictions, good for a shortlist and not for the last 5%.

`families` and `triton` describe a kernel's work, `formula` turns any such description into a time, and
`cards` has each card's constants, and `fit` moves them toward a search's measured times. See docs/cost-model.md.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import inf

import numpy as np

from mmatune.isa.families import declared_in
from mmatune.plan import Plan
from mmatune.problem import Problem
from mmatune.search.model.bounds import name_bound
from mmatune.search.model.cards import constants_for
from mmatune.search.model.constants import Constants
from mmatune.search.model.fit import fit
from mmatune.search.model.formula import evaluate
from mmatune.search.model.work import Work, stack
from mmatune.verify.sass import MainLoop

__all__ = [
    "Constants",
    "Estimate",
    "constants_for",
    "describe",
    "estimate",
    "predict",
    "predicted_us",
    "refit",
]

# The prior's weight. Moving a constant by a third costs as much as one time that is 7% out.
_HOLD = 12.0
_ITERATIONS = 8
_DESCRIPTIONS: Mapping[str, Callable[[Plan, MainLoop | None], Work]] = declared_in(
    f"{__name__}.families", "describe"
)


@dataclass(frozen=True)
class Estimate:
    """`bound` names what takes the most time, and `explanation` gives its numbers in a sentence."""

    time_us: float
    bound: str
    explanation: str


def describe(plan: Plan, sass: MainLoop | None = None) -> Work:
    return _DESCRIPTIONS[plan.config.family](plan, sass)


def predict(plan: Plan, constants: Constants | None = None, sass: MainLoop | None = None) -> Estimate:
    """The time of a legal plan, by default with its card's constants. With `sass`, its main loop is counted."""
    return estimate(describe(plan, sass), constants or constants_for(plan.gpu))


def estimate(work: Work, constants: Constants) -> Estimate:
    timeline = evaluate(work, constants)
    # To the nanosecond, so that configs which differ only by rounding tie.
    return Estimate(round(timeline.time_us, 3), *name_bound(work, timeline))


def predicted_us(plan: Plan, constants: Constants | None = None) -> float:
    """`predict` without the explanation, which a search does not read."""
    return float(round(evaluate(describe(plan), constants or constants_for(plan.gpu)).time_us, 3))


def refit(samples: Sequence[tuple[Plan, float]], prior: Constants) -> Constants:
    """Constants for plans with their measured microseconds. The fewer there are, the closer to `prior`."""
    usable = [(plan, time_us) for plan, time_us in samples if 0 < time_us < inf]
    if not usable:
        return prior
    numbers: dict[Problem, int] = {}
    problems = np.array([numbers.setdefault(plan.problem, len(numbers)) for plan, _ in usable])
    work = stack([describe(plan) for plan, _ in usable])
    measured_us = np.array([time_us for _, time_us in usable], dtype=np.float64)
    return fit(work, measured_us, problems, prior, hold=_HOLD, iterations=_ITERATIONS)
