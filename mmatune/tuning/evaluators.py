"""The ways of turning a legal config into a trial: by the cost model, on one card, or on several."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from queue import SimpleQueue
from typing import get_args

from msgspec.structs import replace

from mmatune.config import Config
from mmatune.records import Trial
from mmatune.runtime.card import Card
from mmatune.runtime.values import Failure, FailureKind
from mmatune.tuning.compiler_pool import CompilerPool, failed
from mmatune.tuning.cost_model import CostModel
from mmatune.tuning.events import Listener, TrialStarted, print_notices

_OF_THE_CARD = (None, *get_args(FailureKind))  # any other reason is a verdict of code that may have changed


@dataclass(frozen=True)
class Context:
    """What an evaluator has of its search. `resumed` are its own trials, and `others` those of like searches."""

    model: CostModel
    resumed: Sequence[Trial] = ()
    others: Sequence[Trial] = ()
    emit: Listener = print_notices


class Evaluator(ABC):
    """The search loop uses `submit`, `next_done` and `cancel`. By default trials run one at a time, in order."""

    def __init__(self, context: Context) -> None:
        self._model, self._request, self._emit = context.model, context.model.request, context.emit
        self._waiting: deque[Config] = deque()

    def submit(self, config: Config) -> None:
        """Returns at once. Work on the config may begin now, or not until `next_done`."""
        self._waiting.append(config)

    def next_done(self) -> Trial | None:
        """Waits for any submitted trial to end. None means that there is none."""
        if not self._waiting:
            return None
        self._emit(TrialStarted(self._request.problem, self._waiting[0]))
        return self.evaluate(self._waiting.popleft())

    def cancel(self) -> None:
        """Drop the trials that have not begun."""
        self._waiting.clear()

    def evaluate(self, config: Config) -> Trial:
        error, budget = self._request.error(config), self._request.error_budget
        if error > budget:  # the space was narrowed by examples, and splits differ from them
            detail = f"{error:.3e} is over the budget of {budget:g}"
            return Trial(config, "illegal", "max_error", detail, rel_error=error)
        return self._time(Trial(config, "ok", predicted_us=self._model.cost(config), rel_error=error))

    @abstractmethod
    def _time(self, trial: Trial) -> Trial:
        """The trial with its time, or with the reason why it has none."""


def _reused(earlier: Trial, trial: Trial) -> Trial:
    return replace(
        earlier, config=trial.config, predicted_us=trial.predicted_us, rel_error=trial.rel_error, reused=True
    )


class NoCard(Evaluator):
    """A trial's time is its prediction, which holds for its config. Nothing is assembled until the finals."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._earlier = {trial.config: trial for trial in context.others if trial.counts}

    def _time(self, trial: Trial) -> Trial:
        if earlier := self._earlier.get(trial.config):
            return _reused(earlier, trial)
        return replace(trial, time_us=trial.predicted_us)


class OneCard(Evaluator):
    """Kernels are assembled ahead while one is timed. A measurement holds for the cubin and launch that ran."""

    def __init__(self, compilers: CompilerPool, card: Card, context: Context) -> None:
        super().__init__(context)
        self._compilers, self._card = compilers, card
        self._earlier = {t.binary: t for t in context.others if t.counts and t.reason in _OF_THE_CARD}
        # A duplicate cannot stand for its binary, since its original may have been cut short.
        self._originals = {t.binary: t.config for t in reversed(context.resumed) if t.status != "duplicate"}
        self._best_us = min((t.time_us for t in context.resumed if t.time_us), default=None)

    def submit(self, config: Config) -> None:
        self._compilers.order(self._request.space.plan(config))
        super().submit(config)

    def _time(self, trial: Trial) -> Trial:
        trial, kernel = self._compilers.assemble(self._request.space.plan(trial.config), trial)
        if trial.status != "ok":
            return trial
        if (original := self._originals.setdefault(trial.binary, trial.config)) != trial.config:
            return replace(trial, status="duplicate", reason="same_binary", detail=f"the same as {original}")
        if earlier := self._earlier.get(trial.binary):
            trial = _reused(earlier, trial)
        elif isinstance(timing := self._card.measure(kernel, best_us=self._best_us), Failure):
            trial = failed(trial, timing.kind, timing.detail)
        else:
            trial = replace(
                trial, time_us=timing.time_us, spread_us=timing.spread_us, detail=timing.spoiled_by
            )
        self._best_us = min(filter(None, (self._best_us, trial.time_us)), default=None)
        return trial


class ManyCards(OneCard):
    """Each trial starts at once in a thread, so a kernel that hangs holds up only its own card of the pool."""

    def __init__(self, compilers: CompilerPool, pool: Card, threads: Executor, context: Context) -> None:
        super().__init__(compilers, pool, context)
        self._threads = threads
        self._running: set[Future[Trial]] = set()
        self._ended: SimpleQueue[Future[Trial]] = SimpleQueue()

    def submit(self, config: Config) -> None:
        self._emit(TrialStarted(self._request.problem, config))
        self._compilers.order(self._request.space.plan(config))
        self._running.add(future := self._threads.submit(self.evaluate, config))
        future.add_done_callback(self._ended.put)

    def next_done(self) -> Trial | None:
        while self._running:
            self._running.remove(future := self._ended.get())
            if not future.cancelled():
                return future.result()
        return None

    def cancel(self) -> None:
        for future in self._running:
            future.cancel()
