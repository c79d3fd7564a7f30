"""Running a `search`, and showing what came of it however it ends."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import typer

from mmatune.cli import options as o
from mmatune.cli.interrupts import STATUS, Interrupts
from mmatune.errors import MmatuneError, notice
from mmatune.problem import Problem
from mmatune.records import Result, Results, Trial, Workload
from mmatune.report.console import console
from mmatune.report.progress import watching
from mmatune.report.results import print_next, print_result
from mmatune.report.workload import print_finished, print_stopped, print_workload
from mmatune.store.selection import search_of
from mmatune.tune.campaign import Campaign, Job
from mmatune.tune.tally import Tally
from mmatune.tune.workload_log import WorkloadLog


class Run:
    """With a `log`, the shapes are a workload, and one summary stands for their reports."""

    def __init__(self, interrupts: Interrupts, db: Path, as_json: bool) -> None:
        self._interrupts, self._db, self._as_json = interrupts, db, as_json
        self._out, self._errors = console(stderr=as_json), console(stderr=True)
        self._tally = Tally(())
        self._why_predicted = ""
        self._log: WorkloadLog | None = None
        self._fatal: MmatuneError | None = None
        self._begun = False
        self._shown: set[Problem] = set()

    def tune(self, campaign: Campaign, jobs: Sequence[Job], log: WorkloadLog | None = None) -> None:
        self._why_predicted = "" if campaign.ray else campaign.machine.why_predicted
        problems = (
            [shape.problem for shape in log.workload.shapes] if log else [job.request.problem for job in jobs]
        )
        self._tally, self._log = Tally(problems), log
        winners = campaign.run(jobs, self._watch, self._failed if log or len(jobs) > 1 else None, self._won)
        try:
            for result, _ in winners:
                with self._interrupts.held():
                    self._show(result)
        except MmatuneError as error:
            if self._interrupts.asked or not self._tally.results:
                raise
            self._fatal = error
        finally:
            getattr(winners, "close", lambda: None)()  # so that its workers end now

    @contextmanager
    def _watch(self, job: Job) -> Iterator[Callable[[Trial], None]]:
        problem, stopped = job.request.problem, False
        if self._log and not self._begun:
            with self._interrupts.held():
                self._begun = True
                self._log.begin(job.measured)

        def on_trial(trial: Trial) -> None:
            self._tally.saw(problem, trial, job.measured)
            show(trial)
            self._interrupts.check()

        with watching(problem, job.budget.trials, job.measured, job.budget.seconds) as show:
            try:
                yield on_trial
            except KeyboardInterrupt:  # `conclude` speaks for all the shapes, so the bar need not
                stopped = True
        if stopped:
            raise KeyboardInterrupt

    def _won(self, result: Result) -> None:
        with self._interrupts.held():
            self._tally.won(result)
            if self._log:
                self._log.won(result)

    def _show(self, result: Result) -> None:
        self._shown.add(result.problem)
        if self._log:
            print_finished(self._errors, result, len(self._shown), len(self._log.jobs))
        elif not self._as_json:
            print_result(self._out, result)

    def _failed(self, job: Job, error: MmatuneError) -> None:
        self._interrupts.check()
        self._tally.failed(job.request.problem, error)
        notice(f"{job.request.problem} is left out: {' '.join(str(error).split())}")
        if self._log:
            self._log.failed(job.request.problem, error)

    def conclude(self) -> None:
        results, unfinished = self._tally.results, self._tally.unfinished
        workload = self._log.workload if self._log else None
        for result in results:
            if result.problem not in self._shown:  # it was waiting for an earlier shape when the run stopped
                self._show(result)
        if self._as_json:
            if predicted := [result for result in results if not result.measured]:
                why = self._why_predicted or predicted[0].notes.get("predicted", "no GPU was used")
                self._out.print(f"Times are predicted, not measured ({why}).")
            o.print_json(Results(1, results, workload, unfinished))
        elif workload:
            self._summarise(workload)
        elif not self._fatal:
            for result in results:
                words = o.export_words(self._db, search_of(self._db, result), result.problem.shape)
                print_next(self._out, *words, *_format_for(result.consumer))
        if self._interrupts.asked and (unfinished or not results):
            print_stopped(self._errors, unfinished, len(results))
        if self._interrupts.asked:
            raise typer.Exit(STATUS)
        if self._fatal:
            raise self._fatal
        if errors := self._tally.errors:
            notice(f"{len(errors)} of {len(results) + len(unfinished)} shapes have no answer")
            raise typer.Exit(max(error.exit_status for error in errors))

    def _summarise(self, workload: Workload) -> None:
        if not any(shape.search or shape.failure for shape in workload.shapes):
            return
        print_workload(self._out, workload)
        if any(shape.search for shape in workload.shapes):
            self._out.print("For one shape in full, give its id to `mmatune report --search`.")
            where = () if self._db == o.DEFAULT_DB else ("--db", self._db)
            which = ("--all", *("--partial",) * bool(self._tally.unfinished))
            print_next(
                self._out, "export", *which, *where, "--out", "kernels", *_format_for(workload.consumer)
            )


def _format_for(consumer: str | None) -> tuple[str, ...]:
    return ("--format", consumer) if consumer else ()
