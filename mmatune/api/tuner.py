"""A whole search: resume, explore, settle, store."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from mmatune.api.brief import Brief
from mmatune.api.finals import Finals, peers, with_counts
from mmatune.api.machine import Machine, generator_digest
from mmatune.api.trials import Trials
from mmatune.api.workshop import Workshop
from mmatune.config import format_pins
from mmatune.launch import Kernel
from mmatune.records import Request, Result, Trial
from mmatune.runtime.card import Card
from mmatune.search.study import Budget, explore
from mmatune.store import Store


class Tuner:
    """Holds what searches share: the database, the assembler's threads and the card's worker."""

    def __init__(self, machine: Machine, db: Path, *, seed: int = 0, kernel_limit_s: float = 10) -> None:
        self.machine, self._seed = machine, seed
        with ExitStack() as stack:
            self._store = stack.enter_context(Store(db, create=True))
            self.workshop = stack.enter_context(Workshop())
            self.card: Card | None = None
            if machine.device:
                self.card = stack.enter_context(Card(machine.device, seed=seed, time_limit_s=kernel_limit_s))
            self._cleanup = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def tune(
        self,
        brief: Brief,
        budget: Budget,
        *,
        cublas: bool = True,
        on_trial: Callable[[Trial], None] = lambda _: None,
    ) -> tuple[Result, Kernel]:
        """The winner and its kernel. `on_trial` sees the resumed trials, then each new one as it ends."""
        store, measured = self._store, self.card is not None
        search = store.begin(
            Request(
                problem=brief.problem,
                target=self.machine.target,
                measured=measured,
                generator=generator_digest(measured),
                pins=format_pins(brief.pins),
                max_error=brief.max_error,
                inputs=brief.inputs,
                seed=self._seed,
            )
        )
        trials, new = store.trials(search), 0
        evaluator = Trials(brief, self.workshop, self.card, store.trials_of_like_searches(search))
        for trial in trials:
            on_trial(evaluator.note(trial))
        for trial in explore(brief.space, brief.guesses(), evaluator, tuple(trials), budget, self._seed):
            store.record(search, measured, trial)
            trials.append(trial)
            new += trial.counts and not trial.reused
            on_trial(trial)

        settled = store.search(search).result
        baselines = peers(brief.problem) if cublas and measured else ()
        if (
            settled
            and settled.trials.new + settled.trials.reused == sum(trial.counts for trial in trials)
            and set(baselines) <= {baseline.name for baseline in settled.baselines}
        ):
            return with_counts(settled, new), store.kernels(search)[0]
        finals = Finals(
            brief, self.machine, self.workshop, self.card, trials, lambda t: store.record(search, measured, t)
        )
        result, kernels = finals.settle(new, baselines)
        store.finish(search, result, kernels)
        return result, kernels[0]
