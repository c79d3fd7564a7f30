"""Chooses what to try next: the cost model's guesses, then Optuna's TPE and steps from the best so far.

The table of trials is the only record. The Optuna study lives in memory and is rebuilt from it.
"""

import math
import random
from collections.abc import Iterator, Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from mmatune.config import Config
from mmatune.search.space import Space

_TPE_TRIES = 3  # TPE repeats itself more and more as it settles
_TPE_MEMORY = 300  # results; each proposal takes time in proportion to them


class Proposer:
    """`ask` never gives a config twice, nor one that `tell` has been given. It may give an illegal one."""

    def __init__(self, space: Space, guesses: Sequence[Config], seed: int) -> None:
        self._space, self._guesses = space, iter(guesses)
        self._rng = random.Random(seed)
        self._seen: set[Config] = set()
        self._times: dict[Config, float] = {}
        self._unexplored: dict[Config, Iterator[Config]] = {}
        self._rest = space.shuffled(self._rng)
        self._distributions: dict[str, BaseDistribution] = {
            axis.name: IntDistribution(0, len(axis.values) - 1)
            if axis.ordered
            else CategoricalDistribution(range(len(axis.values)))
            for axis in space.axes
        }
        self._study = self._new_study()
        self._remembered = 0

    def ask(self) -> Config | None:
        """None means that the space is used up."""
        sources = [self._sampled(), self._near_best()]
        if len(self._seen) % 3 == 0:
            sources.reverse()
        for source in (self._guesses, *sources, self._rest):
            for config in source:
                if config not in self._seen:
                    self._seen.add(config)
                    return config
        return None

    def tell(self, config: Config, time_us: float | None) -> None:
        """None is for a config that gave no time: illegal, or failed."""
        self._seen.add(config)
        self._times[config] = math.inf if time_us is None else time_us
        self._remember(config)
        if time_us is not None:
            self._unexplored[config] = self._shuffled_neighbours(config)
        if self._remembered > 2 * _TPE_MEMORY:
            best = sorted(self._times, key=self._times.__getitem__)[: _TPE_MEMORY // 4]
            self._study, self._remembered = self._new_study(), 0
            for kept in dict.fromkeys(best + list(self._times)[-_TPE_MEMORY:]):
                self._remember(kept)

    def _new_study(self) -> optuna.Study:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        return optuna.create_study(sampler=optuna.samplers.TPESampler(seed=self._rng.getrandbits(32)))

    def _remember(self, config: Config) -> None:
        point = self._space.point(config)
        if all(point[axis.name] in axis.values for axis in self._space.axes):
            params = {axis.name: axis.values.index(point[axis.name]) for axis in self._space.axes}
            self._study.add_trial(
                optuna.trial.create_trial(
                    params=params, distributions=self._distributions, value=self._times[config]
                )
            )
            self._remembered += 1

    def _sampled(self) -> Iterator[Config]:
        for _ in range(_TPE_TRIES):
            trial = self._study.ask(self._distributions)
            # Results come back through `tell`, by config, the same way as those of an earlier run.
            self._study.tell(trial, state=optuna.trial.TrialState.FAIL)
            yield self._space.config(
                {axis.name: axis.values[trial.params[axis.name]] for axis in self._space.axes}
            )

    def _shuffled_neighbours(self, config: Config) -> Iterator[Config]:
        neighbours = list(self._space.neighbours(config))
        self._rng.shuffle(neighbours)
        yield from neighbours

    def _near_best(self) -> Iterator[Config]:
        while self._unexplored:
            best = min(self._unexplored, key=self._times.__getitem__)
            # Not `yield from`, which would close the shared iterator when this one is dropped.
            for neighbour in self._unexplored[best]:  # noqa: UP028
                yield neighbour
            del self._unexplored[best]
