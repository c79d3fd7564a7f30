"""One search from start to end: resume, propose and evaluate until the budget is spent, and run the finals."""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import cached_property

from msgspec.structs import replace

from mmatune.config import Config
from mmatune.options import DEFAULT_SAMPLER
from mmatune.records import Trial
from mmatune.runtime.baselines.peers import peers
from mmatune.search.model import constants_for
from mmatune.search.samplers import make_sampler
from mmatune.search.space import Space
from mmatune.search.study import ConfigStudy
from mmatune.tuning.conditions import with_disturbances
from mmatune.tuning.cost_model import CostModel
from mmatune.tuning.error_sweep import more_accurate_configs
from mmatune.tuning.evaluators import Context, Evaluator
from mmatune.tuning.events import SearchStarted, TrialEnded, TrialsLoaded, Won
from mmatune.tuning.finals import Finals, notes_on, with_counts
from mmatune.tuning.front import find_front
from mmatune.tuning.job import Budget, Job
from mmatune.tuning.staleness import is_current, stamped
from mmatune.tuning.tuner import Tuner
from mmatune.tuning.warm_start import fitted_constants, inherited_configs, nearby_winners

_TRIALS_FOR_ACCURACY = 2
_HOPELESS, _HOPELESS_HANGS = 20, 3  # trials; each hang takes the whole of the kernel's time limit
LOOKAHEAD = 6  # trials submitted and not done; fixed, so that a seed gives the same search on any machine


def run_search(tuner: Tuner, job: Job) -> Won:
    """Emits each event as it happens, and returns the last."""
    problem, measured = job.request.problem, tuner.card is not None
    tuner.emit(SearchStarted(problem, job.budget, measured))
    baselines = peers(problem) if job.cublas and measured else ()
    search = _Search(tuner, dataclasses.replace(job, request=tuner.on_this_card(job.request, baselines)))
    search.run_trials()
    won = search.stored_winner(baselines) or search.run_finals(baselines)
    tuner.emit(won)
    return won


class _Search:
    def __init__(self, tuner: Tuner, job: Job) -> None:
        """Resume from the database, and take what its other searches can tell."""
        store, request, measured = tuner.store, job.request, tuner.card is not None
        self._tuner, self._request, self._budget = tuner, request, job.budget.started()
        self._id = store.begin(tuner.key(request))
        resumed, retried = store.trials(self._id), []
        # A copy is passed over, since the original may have failed a final since, or been tried again.
        others = [trial for trial in store.trials_of_like_searches(self._id) if not trial.reused]
        if job.retry_failed:
            retried = [trial.config for trial in resumed if trial.status == "failed"]
            resumed, others = ([t for t in each if t.status != "failed"] for each in (resumed, others))
        self._trials, self._new = {trial.config: trial for trial in resumed}, 0
        tuner.emit(TrialsLoaded(request.problem, self._id, tuple(resumed)))

        constants = (
            fitted_constants(store, self._id, request.space) if measured else constants_for(request.gpu)
        )
        inherited = inherited_configs(store, self._id, request.space) if measured else []
        # Another sampler is not handed the default's winners, or it would pass them off as its own.
        nearby = nearby_winners(store, request.space) if tuner.sampler == DEFAULT_SAMPLER else []
        self._first = [*job.first, *retried, *inherited, *nearby]
        self._model = CostModel(request, constants, measured=measured)
        self._evaluator = tuner.new_evaluator(Context(self._model, resumed, others, tuner.emit))

    @cached_property
    def _study(self) -> ConfigStudy:
        """Made only if there are trials to run, since the model's guesses take a second."""
        space, model, seed = self._request.space, self._model, self._tuner.seed + len(self._trials)
        sampler = make_sampler(self._tuner.sampler, space, model.cost, lambda: model.guesses, seed)
        return ConfigStudy(space, sampler, seed, self._trials.values())

    def run_trials(self) -> None:
        """Chase time, and give the last few trials to accuracy."""
        budget, total = self._budget, self._budget.trials
        kept = min(_TRIALS_FOR_ACCURACY, total // 4) if total else _TRIALS_FOR_ACCURACY
        self._spend(dataclasses.replace(budget, trials=total and total - kept), self._first)
        if (room := min(kept, total - self._spent) if total else kept) > 0:
            untried = [config for config in self._first if config not in self._trials]
            last = list(dict.fromkeys([*untried, *more_accurate_configs(self._model, self._trials)]))[:room]
            self._spend(Budget(trials=self._spent + len(last)), last)
            if total:
                self._spend(budget, ())

    @property
    def _spent(self) -> int:
        return sum(trial.counts for trial in self._trials.values())

    def _spend(self, budget: Budget, first: Sequence[Config]) -> None:
        if not budget.has_room_after(self._spent):
            return
        request = self._request
        self._study.enqueue(first)
        for trial in explore(request.space, self._study, self._evaluator, budget):
            if trial.rel_error is None:  # it broke a rule, so it has no kernel and no splits
                trial = replace(trial, rel_error=request.error(replace(trial.config, split_k=1)))
            self._trials[trial.config] = trial
            self._new += trial.counts and not trial.reused
            self._tuner.emit(TrialEnded(request.problem, trial))

    def stored_winner(self, baselines: Sequence[str]) -> Won | None:
        """The last run's answer, if nothing that it rests on has changed."""
        stored = None if self._new else self._tuner.store.winner(self._id)
        if not stored or not is_current(stored[0], self._trials.values(), baselines):
            return None
        result, kernel = stored
        notes = result.notes | notes_on(self._request, result.config)  # the same files may have new names
        if not result.measured:
            notes["predicted"] = self._tuner.machine.why_predicted
        return Won(with_counts(replace(result, notes=notes), new=0), (kernel,), reused=True)

    def run_finals(self, baselines: Sequence[str]) -> Won:
        tuner, trials = self._tuner, self._trials
        finals = Finals(self._model, tuner.machine, tuner.compilers, trials, tuner.card, tuner.emit)
        result, kernels = finals.run(self._new, baselines)
        front = find_front(self._model, tuner.compilers, result, tuner.store.trials(self._id))
        result = with_disturbances(replace(result, front=front), trials.values())
        if tuner.sampler != DEFAULT_SAMPLER:
            result = replace(result, notes=result.notes | {"sampler": tuner.sampler_name})
        return Won(stamped(result, trials.values()), kernels)


def explore(space: Space, study: ConfigStudy, evaluator: Evaluator, budget: Budget) -> Iterator[Trial]:
    """Ask, evaluate and tell, and yield each trial as it ends. Illegal and duplicate ones use no budget."""
    spent = hangs = pending = 0
    have_time = False

    def count(trial: Trial) -> None:
        nonlocal spent, hangs, have_time
        spent += trial.counts
        hangs += trial.reason == "timeout"
        have_time |= trial.time_us is not None

    def tell(trial: Trial) -> Trial:
        count(trial)
        study.tell(trial)
        return trial

    for trial in study.trials.values():
        count(trial)
    budget = budget.started()
    # A search that is out of time goes on until it has one result, unless nothing seems to work at all.
    while not (budget.is_out_of_time and (have_time or spent >= _HOPELESS or hangs >= _HOPELESS_HANGS)):
        if pending < LOOKAHEAD and budget.has_room_after(spent + pending) and (config := study.ask()):
            if broken := space.broken(config):
                yield tell(Trial(config, "illegal", broken[0].rule, broken[0].detail))
            else:
                evaluator.submit(config)
                pending += 1
        elif done := evaluator.next_done():
            pending -= 1
            yield tell(done)
        else:
            return
    evaluator.cancel()
    while done := evaluator.next_done():
        yield tell(done)
    study.drop_pending()
