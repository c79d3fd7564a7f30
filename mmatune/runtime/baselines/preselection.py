"""Ranks a library's candidates by a preliminary timing. None of its figures is reported."""

import statistics
from collections.abc import Callable, Sequence

from mmatune.runtime.timer import LOSER_RATIO

_ROUNDS = 5
_ROUNDS_FOR_ALL = 2  # the first finds the card at idle clocks


def ranking(samplers: Sequence[Callable[[], float]]) -> list[int]:
    """Indices, fastest first. Candidates take turns, so that a drifting clock favours none of them."""
    samples: list[list[float]] = [[] for _ in samplers]
    standing = list(range(len(samplers)))
    for played in range(1, _ROUNDS + 1):
        for index in standing:
            samples[index].append(samplers[index]())
        standing.reverse()
        if played == _ROUNDS_FOR_ALL:
            best = min(map(min, samples))
            standing = [index for index in standing if min(samples[index]) <= LOSER_RATIO * best]
    return sorted(range(len(samplers)), key=lambda i: (i not in standing, statistics.median(samples[i])))
