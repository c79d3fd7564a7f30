"""A whole search: resume, explore, settle, store."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from mmatune.config import Config, format_pins
from mmatune.errors import notice
from mmatune.isa.gpus import Residency
from mmatune.launch import Kernel
from mmatune.problem import Problem
from mmatune.records import Rejection, Result, SearchKey, Trial
from mmatune.runtime.baselines.peers import peers
from mmatune.runtime.card import Card
from mmatune.runtime.machine import Machine
from mmatune.runtime.pool import Pool
from mmatune.runtime.values import Device
from mmatune.search.model import DEFAULT
from mmatune.search.study import Budget, explore
from mmatune.store import Store
from mmatune.tune.compiler_pool import CompilerPool
from mmatune.tune.conditions import Conditions, disturbances
from mmatune.tune.experience import fitted_constants, inherited_configs, nearby_winners
from mmatune.tune.finals import Finals, notes_on, with_counts
from mmatune.tune.front import find_front
from mmatune.tune.request import SearchRequest
from mmatune.tune.scout import accurate_rivals
from mmatune.tune.settled import stamped, still_stands
from mmatune.tune.spread import SpreadTrials
from mmatune.tune.trials import Trials
from mmatune.verify.accuracy import data_for

_TRIALS_FOR_ACCURACY = 2


class Tuner:
    """Holds what searches share: the database, the assembler's threads and the card's worker."""

    def __init__(
        self,
        machine: Machine,
        db: Path | Store,
        *,
        seed: int = 0,
        kernel_limit_s: float = 10,
        more_cards: Sequence[Device] = (),
        tell: Callable[[str], None] = notice,
    ) -> None:
        """`more_cards`, of the machine's model, share each search's trials. `tell` hears of what befalls a card."""
        self.machine, self._seed = machine, seed
        self._residency: tuple[Residency, ...] | None = None
        with ExitStack() as stack:
            self._store = stack.enter_context(Store(db, create=True)) if isinstance(db, Path) else db
            self.compilers = stack.enter_context(CompilerPool())
            self.card: Card | None = None
            hear = Conditions(tell).hear
            if machine.device and more_cards:
                cards = [machine.device, *more_cards]
                pool = Pool(cards, seed=seed, time_limit_s=kernel_limit_s, on_condition=hear, tell=tell)
                self.card = stack.enter_context(pool)
                self._threads = ThreadPoolExecutor(2 * len(cards))  # each waits for ptxas, then for a card
                stack.callback(self._threads.shutdown, cancel_futures=True)
                stack.callback(pool.abandon)
            elif machine.device:
                card = Card(machine.device, seed=seed, time_limit_s=kernel_limit_s, on_condition=hear)
                self.card = stack.enter_context(card)
            self._cleanup = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def require_room(self, problems: Sequence[Problem]) -> None:
        """Refuse now a problem that the card's free memory would refuse hours from now."""
        if self.card:
            self.card.require_room(problems)

    def on_this_card(self, request: SearchRequest, baselines: Sequence[str]) -> SearchRequest:
        """With what only the card can tell: how many clusters fit, and whether cuBLAS overlaps its launches."""
        if not self.card or request.gpu.arch != "sm_90a":
            return request
        if self._residency is None:
            self._residency = self.card.residency()
        libraries = [name for name in baselines if name != "triton"]  # whose cubins we launch ourselves
        pdl = (
            request.pdl
            if request.pdl is not None
            else bool(libraries) and self.card.overlaps(request.problem, libraries)
        )
        settled = dataclasses.replace(
            request, gpu=dataclasses.replace(request.gpu, residency=self._residency), pdl=pdl
        )
        return request if settled == request else settled

    def tune(
        self,
        request: SearchRequest,
        budget: Budget,
        *,
        cublas: bool = True,
        retry_failed: bool = False,
        first: Sequence[Config] = (),
        on_trial: Callable[[Trial], None] = lambda _: None,
        on_try: Callable[[Config], None] = lambda _: None,
    ) -> tuple[Result, Kernel]:
        """The winner and its kernel. `on_trial` sees the resumed trials, then each new one as it ends.

        `on_try` sees each config before its trial starts. `first` go ahead of the search's own choices.
        """
        store, measured = self._store, self.card is not None
        baselines = peers(request.problem) if cublas and measured else ()
        request = self.on_this_card(request, baselines)
        budget = budget.started()
        search = store.begin(self._key(request))
        trials = store.trials(search)
        # A copy is passed over, since the original may have failed a final since, or been tried again.
        known = [trial for trial in store.trials_of_like_searches(search) if not trial.reused]
        again = [trial.config for trial in trials if trial.status == "failed"] if retry_failed else []
        if retry_failed:
            trials, known = (
                [trial for trial in each if trial.status != "failed"] for each in (trials, known)
            )
        constants = fitted_constants(store, search, request.space) if measured else DEFAULT
        evaluator = (
            SpreadTrials(request, self.compilers, self.card, constants, known, self._threads)
            if isinstance(self.card, Pool)
            else Trials(request, self.compilers, self.card, constants, known)
        )
        for trial in trials:
            on_trial(evaluator.note(trial))

        standing = {trial.config: trial for trial in trials}

        def record(trial: Trial) -> None:
            store.record(search, measured, trial)
            standing[trial.config] = trial

        inherited = inherited_configs(store, search, request.space) if measured else []
        new, first = 0, [*first, *again, *inherited, *nearby_winners(store, request.space)]
        for trial in self._explore(evaluator, _Announced(evaluator, on_try), standing, budget, first):
            record(trial)
            new += trial.counts and not trial.reused
            on_trial(trial)

        won = None if new else store.winner(search)
        if won and still_stands(won[0], standing.values(), baselines):
            settled, kernel = won
            notes = settled.notes | notes_on(request, settled.config)  # the same files may have new names
            notes |= {} if measured else {"predicted": self.machine.why_predicted}
            return with_counts(replace(settled, notes=notes), new), kernel
        result, kernels = Finals(evaluator, self.machine, standing.values(), record).settle(new, baselines)
        findings = result.notes.get("disturbed"), disturbances(standing.values())
        if disturbed := "; ".join(filter(None, findings)):
            result = replace(result, notes=result.notes | {"disturbed": disturbed})
        result = replace(result, front=find_front(evaluator, result, store.trials(search)))
        result = stamped(result, standing.values())
        store.finish(search, result, kernels)
        return result, kernels[0]

    def _explore(
        self,
        evaluator: Trials,
        announced: "_Announced",
        standing: Mapping[Config, Trial],
        budget: Budget,
        first: Sequence[Config],
    ) -> Iterator[Trial]:
        """Chase time, and give the last few trials to accuracy. The caller adds each trial to `standing`."""
        guesses = cache(evaluator.guesses)

        def spend(budget: Budget, first: Sequence[Config]) -> Iterator[Trial]:
            history = tuple(standing.values())
            yield from explore(
                evaluator.request.space, guesses, announced, history, budget, self._seed, first
            )
            yield from announced.remaining()

        def spent() -> int:
            return sum(trial.counts for trial in standing.values())

        kept = min(_TRIALS_FOR_ACCURACY, budget.trials // 4) if budget.trials else _TRIALS_FOR_ACCURACY
        yield from spend(dataclasses.replace(budget, trials=budget.trials and budget.trials - kept), first)
        room = min(kept, budget.trials - spent()) if budget.trials else kept
        if room > 0:
            untried = [config for config in first if config not in standing]
            last = list(dict.fromkeys([*untried, *accurate_rivals(evaluator, standing.values())]))[:room]
            yield from spend(Budget(trials=spent() + len(last)), last)
            if budget.trials:
                yield from spend(budget, ())

    def _key(self, request: SearchRequest) -> SearchKey:
        measured, generator = (
            self.card is not None,
            dataclasses.replace(self.machine, gpu=request.gpu).generator,
        )
        return SearchKey(
            problem=request.problem,
            target=self.machine.target,
            measured=measured,
            generator=generator + (f" for {request.consumer}" if request.consumer else ""),
            pdl=bool(request.pdl),
            pins=format_pins(request.pins),
            max_error=request.error_budget,
            inputs=data_for(request.problem, request.inputs).fingerprint,
            seed=self._seed,
            method=self.machine.method,
        )


class _Announced:
    """An evaluator that says which trial it is starting."""

    def __init__(self, trials: Trials, on_try: Callable[[Config], None]) -> None:
        self._trials, self._on_try = trials, on_try

    def cost(self, config: Config) -> float:
        return self._trials.cost(config)

    def reject(self, config: Config, rejection: Rejection) -> Trial:
        return self._trials.reject(config, rejection)

    def prepare(self, config: Config) -> None:
        if isinstance(self._trials, SpreadTrials):
            self._on_try(config)
        self._trials.prepare(config)

    def evaluate(self, config: Config) -> Trial:
        if not isinstance(self._trials, SpreadTrials):
            self._on_try(config)
        return self._trials.evaluate(config)

    def remaining(self) -> Iterator[Trial]:
        if isinstance(self._trials, SpreadTrials):
            yield from self._trials.remaining()
