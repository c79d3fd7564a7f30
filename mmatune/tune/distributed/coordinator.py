"""Deals jobs to hands, is the one writer to the database, and moves a lost hand's job to another."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from mmatune.config import Config
from mmatune.errors import MmatuneError, NoAnswerError, ToolError
from mmatune.launch import Kernel
from mmatune.problem import Problem
from mmatune.records import Result, Target, Trial
from mmatune.runtime.footprint import NoRoomError
from mmatune.search.study import Budget
from mmatune.store import Store
from mmatune.tune.distributed.messages import Assignment, LostError, Report, StoreCall, Trying, Won
from mmatune.tune.distributed.pool import Crew, Event, Hand
from mmatune.tune.finals import with_counts
from mmatune.tune.jobs import JOB_FAILURES, Job, OnFailure, OnWon, Watch

_TRIAL_LIVES = 3  # hands that one trial may take down
_JOB_LIVES = 5  # hands that a job may lose in a row outside any trial, in its final for one


@dataclass(eq=False)
class _Task:
    """A job's way through the campaign. `target` is where its trials were timed, and can be reused."""

    job: Job
    target: Target | None
    budget: Budget | None = None  # with its clock running
    search: int = 0
    trials: list[Trial] = field(default_factory=list)
    seen: set[Config] = field(default_factory=set)
    new: Counter[int] = field(default_factory=Counter)  # trials of this run, by search
    trying: set[Config] = field(default_factory=set)
    cut_short: tuple[Config, ...] = ()
    deaths: Counter[Config | None] = field(default_factory=Counter)
    outcome: Won | MmatuneError | None = None


class Foreman:
    def __init__(
        self,
        crew: Crew,
        store: Store,
        tell: Callable[[str], None],
        on_won: OnWon,
        *,
        cublas: bool,
        retry_failed: bool,
    ) -> None:
        self._crew, self._store, self._tell, self._on_won = crew, store, tell, on_won
        self._cublas, self._retry_failed = cublas, retry_failed
        self._measured = crew.model.machine.device is not None
        self._waiting: list[_Task] = []
        self._running: dict[Hand, _Task] = {}

    def run(
        self, jobs: Sequence[Job], watch: Watch, on_failure: OnFailure | None
    ) -> Iterator[tuple[Result, Kernel]]:
        """One job is watched at a time, the earliest that is not yet given back."""
        targets = self._last_targets()
        tasks = [_Task(job, targets.get(job.request.problem)) for job in jobs]
        self._waiting = list(tasks)
        for index, task in enumerate(tasks):
            try:
                with watch(replace(task.job, measured=self._measured)) as on_trial:
                    won = self._await(task, on_trial)
            except JOB_FAILURES as error:
                if on_failure is None:
                    raise
                on_failure(task.job, error)
            except KeyboardInterrupt:
                self._show_interrupted(tasks[index + 1 :], watch)
                raise
            else:
                yield won.result, won.kernel

    def _last_targets(self) -> dict[Problem, Target]:
        searches = self._store.searches()
        with self._store.reading() as db:
            rows = db.execute("select id, gpu, arch, ptxas, device, driver from searches").fetchall()
        targets = {search: Target(*target) for search, *target in rows}
        return {each.problem: targets[each.id] for each in searches if each.measured == self._measured}

    def _await(self, task: _Task, on_trial: Callable[[Trial], None]) -> Won:
        shown = 0
        while True:
            for trial in task.trials[shown:]:
                on_trial(trial)
            shown = len(task.trials)
            if isinstance(task.outcome, Won):
                return task.outcome
            if task.outcome:
                raise task.outcome
            self._deal()
            if heard := self._crew.listen():
                self._handle(*heard)

    def _show_interrupted(self, tasks: Sequence[_Task], watch: Watch) -> None:
        """Each job that has begun meets the Ctrl-C in its own watch, which may show its best so far."""
        for task in (task for task in tasks if task.trials and not isinstance(task.outcome, Won)):
            with (
                contextlib.suppress(KeyboardInterrupt),
                watch(replace(task.job, measured=self._measured)) as on_trial,
            ):
                for trial in task.trials:
                    with contextlib.suppress(KeyboardInterrupt):  # a watcher may raise it again at every call
                        on_trial(trial)
                raise KeyboardInterrupt

    def _deal(self) -> None:
        """A job waits for a hand that can reuse its trials, if there is such a hand."""
        hands = self._crew.ready
        idle = [hand for hand in hands if hand not in self._running]
        if not idle:
            return
        targets = {hand: hand.ready.target for hand in hands if hand.ready}
        for task in list(self._waiting):
            anywhere = task.target not in targets.values()
            if hand := next((each for each in idle if anywhere or targets[each] == task.target), None):
                idle.remove(hand)
                self._assign(task, hand)
        if not self._waiting:
            for hand in idle[1:]:  # one stays, to take over from a hand that is lost
                self._crew.dismiss(hand)

    def _assign(self, task: _Task, hand: Hand) -> None:
        assert hand.ready
        retry_failed = self._retry_failed and task.budget is None  # once, or no trial could be given up
        afresh = task.job.afresh if task.target != hand.ready.target else None
        task.budget = task.budget or (afresh or task.job.budget).started()
        deadline = task.budget.deadline  # by this machine's clock, which means nothing on another
        budget = Budget(task.budget.trials, None if deadline is None else max(deadline - time.monotonic(), 0))
        task.target = hand.ready.target
        self._waiting.remove(task)
        self._running[hand] = task
        request = replace(task.job.request, gpu=hand.ready.machine.gpu)
        hand.send(Assignment(request, budget, self._cublas, retry_failed, task.cut_short))

    def _handle(self, hand: Hand, event: Event) -> None:
        task = self._running[hand]
        if not isinstance(event, Report):
            self._reassign(task, hand, event)
            return
        for text in event.notices:
            self._tell(f"{hand.link.name}: {text}")
        for trial in event.trials:
            self._show(task, trial)
        match subject := event.subject:
            case StoreCall():
                hand.send(self._call(task, subject))
            case Trying(config):
                task.trying.add(config)
                hand.send(None)
            case Won(result, kernel):
                del self._running[hand]
                task.outcome = Won(with_counts(result, task.new[task.search]), kernel)
                self._on_won(task.outcome.result)
            case ToolError():
                self._reassign(task, hand, subject)
            case NoRoomError() if len(self._crew.ready) > 1:  # or it would take, and fail, every waiting job
                self._reassign(task, hand, subject)
            case MmatuneError():
                del self._running[hand]
                task.outcome = subject

    def _show(self, task: _Task, trial: Trial) -> None:
        if trial.config not in task.seen:  # a hand that takes over goes through the earlier ones again
            task.seen.add(trial.config)
            task.trials.append(trial)

    def _call(self, task: _Task, call: StoreCall) -> object:
        answer = getattr(self._store, call.method)(*call.arguments, **call.keywords)
        if call.method == "begin":
            task.search = answer
        elif call.method == "record" and (trial := call.arguments[-1]).config in task.trying:
            task.trying.remove(trial.config)
            task.new[task.search] += trial.counts and not trial.reused
            task.deaths[None] = 0
            self._show(task, trial)
        elif call.method == "finish":
            task.trying.clear()
        return answer

    def _reassign(self, task: _Task, hand: Hand, error: Exception) -> None:
        del self._running[hand]
        self._crew.lose(hand, error)
        suspects, task.trying = tuple(task.trying), set()
        task.cut_short = suspects or task.cut_short
        if isinstance(error, LostError):
            task.deaths.update(suspects or [None])
        for config in suspects:
            if task.deaths[config] >= _TRIAL_LIVES:
                trial = Trial(
                    config, "failed", "lost_worker", f"{_TRIAL_LIVES} workers died in it; the last: {error}"
                )
                self._store.record(task.search, self._measured, trial)
                task.new[task.search] += 1
                self._show(task, trial)
        if task.deaths[None] >= _JOB_LIVES:
            task.outcome = NoAnswerError(
                f"{_JOB_LIVES} workers in a row died in the search of {task.job.request.problem}; the last: {error}"
            )
        else:
            self._waiting.insert(0, task)
