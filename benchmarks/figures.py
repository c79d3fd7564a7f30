"""A figure beside its goal, as the benchmarks print it."""

from collections.abc import Iterable
from typing import NamedTuple


class Figure(NamedTuple):
    """`what` says whether it is counted, measured, predicted or simulated. One with no goal is always `met`."""

    what: str
    value: str
    goal: str = ""
    met: bool = True


def show(figures: Iterable[Figure]) -> int:
    """Print each as it comes, and return the exit status."""
    missed = 0
    for what, value, goal, met in figures:
        verdict = f" (goal: {goal}; {'met' if met else 'MISSED'})" if goal else ""
        print(f"{what}: {value}{verdict}", flush=True)
        missed += not met
    print(f"{missed} MISSED" if missed else "every goal is met")
    return 1 if missed else 0
