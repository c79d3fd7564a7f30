"""The default sampler: the cost model's best guesses, and then what the corrected model finds most promising."""

import heapq
import random
from collections.abc import Iterator, Sequence
from typing import Any

from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, RandomSampler
from optuna.trial import FrozenTrial, TrialState

from mmatune.config import Config
from mmatune.isa.types import Floats
from mmatune.search.candidates import Candidates, ordered
from mmatune.search.guesses import Cost, opening
from mmatune.search.parameters import Parameters, Params
from mmatune.search.space import Space
from mmatune.search.study import config_of
from mmatune.search.surrogate import Surrogate

_LEADERS = 3  # the best configs, or tiles, from which steps are taken
_REMEMBERED = 120  # results, the fastest, that correct the model
_DARING = 2.0  # standard deviations of doubt in a candidate's favour
_SETTLED, _RARELY = (
    60,
    3,
)  # after so many results each changes little, so one trial in so many adds candidates
_NEW_TILE = (
    5  # one trial in so many goes to an untried tile next to the best, which the corrections take to be alike
)


class ModelSampler(BaseSampler):
    """It draws a whole config at once, and knows of earlier trials only what the study holds."""

    def __init__(self, space: Space, cost: Cost, guesses: Sequence[Config], seed: int) -> None:
        self._space, self._cost, self._parameters = space, cost, Parameters(space)
        self._rng = random.Random(seed)
        self._random = RandomSampler(self._rng.getrandbits(32))
        self._surrogate = Surrogate(space, cost)
        self._seen: set[Config] = set()
        self._opening = iter(opening(guesses, cost))
        self._candidates = Candidates(space, self._surrogate, guesses, self._seen)
        self._proposal: Params = {}
        self._times: dict[Config, float] = {}
        self._pending: dict[int, Config] = {}
        self._heard = 0
        self._is_exact = True  # as with no card, where there is nothing to correct

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        """Which parameters a trial has depends on its family, so the config is chosen here."""
        self._hear(study.get_trials(deepcopy=False)[: trial.number])
        config = next((config for config in self._offers() if config not in self._seen), None)
        self._proposal = self._parameters.params(config) if config else {}
        self._seen.update([config] if config else [])
        return self._parameters.distributions(self._proposal)

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {name: self._proposal[name] for name in search_space}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        """Only when no candidate is left."""
        return self._random.sample_independent(study, trial, param_name, param_distribution)

    def _hear(self, trials: Sequence[FrozenTrial]) -> None:
        self._pending |= {t.number: config for t in trials[self._heard :] if (config := config_of(t))}
        self._heard = len(trials)
        for number, config in list(self._pending.items()):
            self._seen.add(config)
            if trials[number].state != TrialState.RUNNING:
                del self._pending[number]
            if (time_us := trials[number].value) is not None:
                self._times[config] = time_us
                self._is_exact = self._is_exact and time_us == self._cost(config)

    def _offers(self) -> Iterator[Config]:
        yield from self._opening
        fastest = heapq.nsmallest(_REMEMBERED, self._times, key=self._times.__getitem__)
        if not self._is_exact:
            yield from self._most_promising(fastest)
            return
        for config in fastest[:_LEADERS]:
            self._candidates.neighbours(config)
        yield from self._candidates.ranked(lambda configs: list(map(self._cost, configs)))

    def _most_promising(self, fastest: Sequence[Config]) -> Iterator[Config]:
        rows, candidates, turn = self._surrogate.rows, self._candidates, len(self._seen)
        pending = [config for config in self._pending.values() if not self._space.broken(config)]
        posterior = self._surrogate.fit({config: self._times[config] for config in fastest}, pending)

        def promise(configs: Sequence[Config]) -> Floats:
            return posterior.bound(rows(configs), _DARING)

        tiles: dict[object, Config] = {}
        for config in ordered(fastest, lambda configs: posterior.bound(rows(configs))):
            tiles.setdefault(_tile(config), config)
        leaders = list(tiles.values())[:_LEADERS]
        if turn % _NEW_TILE == 0:
            tried = set(map(_tile, self._seen))
            yield from ordered(
                [c for c in candidates.neighbours(leaders[0]) if _tile(c) not in tried], promise
            )
        if len(fastest) < _SETTLED or turn % _RARELY == 0:
            candidates.transplant(leaders[0], posterior, _DARING)
            for start in dict.fromkeys([leaders[0], self._rng.choice(leaders)]):
                candidates.climb(start, posterior, _DARING)
        yield from candidates.ranked(promise)


def _tile(config: Config) -> tuple[int, ...]:
    return *config.tile[:2], *config.warps
