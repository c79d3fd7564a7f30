"""The Optuna study of one search. It lives in memory, and the table of trials stays the only record."""

import random
from collections import deque
from collections.abc import Iterable

import optuna
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState, create_trial

from mmatune.config import Config, parse_pins
from mmatune.records import Trial
from mmatune.search.narrowing import Narrowing
from mmatune.search.parameters import Parameters
from mmatune.search.quiet import quietly
from mmatune.search.space import Space

_PATIENCE = 8  # repeats in a row, after which a sampler is taken to have nothing new


class ConfigStudy:
    """`ask` never gives a config twice, nor one of the `history`. Every config that it gives is to be told.

    A trial with no time is pruned, since samplers learn to avoid those and take no notice of failed ones.
    Only one that says nothing of its config fails: a duplicate, or one that was dropped before it ran.
    """

    def __init__(self, space: Space, sampler: BaseSampler, seed: int, history: Iterable[Trial] = ()) -> None:
        rng = random.Random(seed)
        self._parameters = Parameters(space)
        self._narrowing = Narrowing(sampler, self._parameters, rng)
        self._queue: deque[Config] = deque()
        self._rest = space.shuffled(rng)
        self._pending: dict[Config, optuna.Trial] = {}
        self.trials = {trial.config: trial for trial in history}
        # A sampler with a seed of its own begins a resumed search with what it drew the last time.
        self._patience = _PATIENCE + len(self.trials)
        with quietly():
            self.optuna = optuna.create_study(sampler=self._narrowing, direction="minimize")
        self.optuna.add_trials(map(self._frozen, self.trials.values()))

    def _frozen(self, trial: Trial) -> FrozenTrial:
        params = self._parameters.params(trial.config)
        return create_trial(
            state=_state(trial),
            value=trial.time_us,
            params=params,
            distributions=self._parameters.distributions(params),
            user_attrs={"config": str(trial.config), "status": trial.status},
        )

    def enqueue(self, configs: Iterable[Config]) -> None:
        """They go ahead of the sampler's choices, in place of any that still wait, and need not be in the space."""
        self._queue = deque(configs)

    def ask(self) -> Config | None:
        """None means that the space is used up."""
        with quietly():
            while self._queue:
                if self._is_new(config := self._queue.popleft()):
                    return self._fixed(config)
            for _ in range(self._patience if self._parameters.by_name else 0):
                asked = self.optuna.ask()
                config = self._narrowing.suggest(asked)
                asked.set_user_attr("config", str(config))
                if self._is_new(config):
                    self._pending[config], self._patience = asked, _PATIENCE
                    return config
                self._end(asked, self.trials.get(config), "repeat")
            self._patience = 1
            untried = next(filter(self._is_new, self._rest), None)
            return untried and self._fixed(untried)

    def _is_new(self, config: Config) -> bool:
        return config not in self.trials and config not in self._pending

    def _fixed(self, config: Config) -> Config:
        params = self._parameters.params(config)
        self.optuna.enqueue_trial(params, user_attrs={"config": str(config)})
        self._pending[config] = asked = self.optuna.ask()
        for name in params:
            self._parameters.by_name[name].suggest(asked)
        return config

    def tell(self, trial: Trial) -> None:
        self.trials[trial.config] = trial
        with quietly():
            self._end(self._pending.pop(trial.config), trial, trial.status)

    def drop_pending(self) -> None:
        """For trials that will never end. Their configs may be asked for again."""
        with quietly():
            while self._pending:
                self._end(self._pending.popitem()[1], None, "dropped")

    def _end(self, asked: optuna.Trial, trial: Trial | None, status: str) -> None:
        asked.set_user_attr("status", status)
        self.optuna.tell(asked, trial.time_us if trial else None, _state(trial))


def _state(trial: Trial | None) -> TrialState:
    if trial is None or trial.status == "duplicate":
        return TrialState.FAIL
    return TrialState.PRUNED if trial.time_us is None else TrialState.COMPLETE


def config_of(trial: FrozenTrial) -> Config | None:
    """None while it is being chosen."""
    text = trial.user_attrs.get("config")
    return Config(**parse_pins([text])) if text else None
