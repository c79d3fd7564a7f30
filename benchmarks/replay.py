"""How well the search does on measured landscapes, beside random search and plain TPE at the same budget.

python -m benchmarks.replay

The landscapes are the complete sub-grids in results/*/record.csv, which `mmatune checklist` records.
"""

import random
import statistics
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from itertools import islice
from math import inf
from pathlib import Path

from benchmarks.model import ROOT, read_record
from mmatune.bench.landscapes import sub_grid, sub_space
from mmatune.config import Config
from mmatune.records import Trial
from mmatune.search.guesses import best_guesses
from mmatune.search.model import DEFAULT, Constants, predict, refit
from mmatune.search.proposer import Proposer
from mmatune.search.space import Space
from mmatune.search.tpe import Tpe
from mmatune.tuning.job import Budget
from mmatune.tuning.search import explore

TRIALS, SEEDS, GOAL = 50, 20, 0.02
_COMPLETE = 0.9  # of a sub-grid; ptxas refuses a few configs, and they have no time

Times = Mapping[Config, float]
Strategy = Callable[[Space, Times, int], Iterator[float]]


class Replay:
    """An evaluator that looks times up instead of measuring them."""

    def __init__(self, times: Times) -> None:
        self._times, self._waiting = times, deque[Config]()
        self.submit, self.cancel = self._waiting.append, self._waiting.clear

    def next_done(self) -> Trial | None:
        if not self._waiting:
            return None
        time_us = self._times.get(config := self._waiting.popleft())
        return Trial(config, "ok" if time_us else "failed", time_us=time_us)


def ours(constants: Constants, space: Space, times: Times, seed: int) -> Iterator[float]:
    cost = cache(lambda config: predict(space.plan(config), constants).time_us)
    proposer = Proposer(space, cost, best_guesses(space, cost), seed)
    trials = explore(space, proposer, Replay(times), Budget(TRIALS))
    return (trial.time_us or inf for trial in trials if trial.counts)


def at_random(space: Space, times: Times, seed: int) -> Iterator[float]:
    return iter(random.Random(seed).sample(list(times.values()), len(times)))


def plain_tpe(space: Space, times: Times, seed: int) -> Iterator[float]:
    """Its illegal and repeated proposals are free, as ours are."""
    tpe, seen = Tpe(space, random.Random(seed)), set()
    for _ in range(20 * TRIALS):
        config = tpe.ask()
        tpe.tell(config, times.get(config, inf))
        if config in times and config not in seen:
            seen.add(config)
            yield times[config]


def regrets(strategy: Strategy, space: Space, times: Times, seeds: int) -> list[float]:
    best = min(times.values())
    return [
        min(islice(strategy(space, times, seed), TRIALS), default=inf) / best - 1 for seed in range(seeds)
    ]


def main(results: Path = ROOT / "results", seeds: int = SEEDS) -> int:
    records = [read_record(path) for path in sorted(results.glob("*/record.csv"))]
    if not records:
        print(
            "There is no results/*/record.csv, so the search is not judged. `mmatune checklist` records one."
        )
        return 0
    met = True
    for landscapes in records:
        for problem, samples in landscapes.items():
            gpu, times = samples[0][0].gpu, {plan.config: time_us for plan, time_us in samples}
            grid = {plan.config for plan in sub_grid(problem, gpu)}
            if not times.keys() <= grid or len(times) < _COMPLETE * len(grid):
                print(f"{problem}: skipped, since its {len(times)} times are not the sub-grid of {len(grid)}")
                continue
            others = [each for p, theirs in landscapes.items() if p.shape != problem.shape for each in theirs]
            strategies: dict[str, Strategy] = {
                "ours": partial(ours, DEFAULT),
                "ours, refitted to the other shapes": partial(ours, refit(others)),
                "plain TPE": plain_tpe,
                "random": at_random,
            }
            print(f"{problem} on {gpu.name}: {len(times)} configs, {TRIALS} trials, {seeds} seeds")
            for name, strategy in strategies.items():
                found = regrets(strategy, sub_space(problem, gpu), times, seeds)
                close = sum(regret <= GOAL for regret in found)
                print(
                    f"  {name}: median regret {statistics.median(found):.1%}, within {GOAL:.0%} in {close} of {seeds}"
                )
                met &= name != "ours" or statistics.median(found) <= GOAL
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
