"""The live progress bar, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from time import monotonic
from typing import Self

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column

from mmatune.config import KNOBS
from mmatune.problem import Problem
from mmatune.records import Result, Unfinished
from mmatune.report.console import console, microseconds
from mmatune.tuning.events import Event, Failed, SearchStarted, TrialEnded, TrialsLoaded, Won
from mmatune.tuning.job import Budget
from mmatune.tuning.status import RunStatus


def _bar() -> Progress:
    errors = console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=12),
        TextColumn("{task.fields[count]}", markup=False),
        TimeElapsedColumn(),
        TextColumn("{task.fields[best]}", markup=False, table_column=Column(no_wrap=True)),
        console=errors,
        transient=True,
        disable=not errors.is_terminal,
    )


@contextmanager
def counting(name: str) -> Iterator[Callable[[int, int], None]]:
    """Gives the function to call with the items done and their total."""
    with _bar() as bar:
        task = bar.add_task(name, total=None, count="", best="")
        yield lambda done, total: bar.update(task, completed=done, total=total, count=f"{done}/{total}")


class SearchBar:
    """A listener that shows the earliest search still running. It leaves the screen whenever a search ends.

    As a context, it answers Ctrl-C with the best so far.
    """

    def __init__(self) -> None:
        self._status = RunStatus()
        self._running: dict[Problem, tuple[Budget, float]] = {}
        self._bar: Progress | None = None

    def __call__(self, event: Event) -> None:
        self._status(event)
        match event:
            case SearchStarted(problem, budget):
                self._running.setdefault(problem, (budget, monotonic()))
                self._draw()
            case TrialsLoaded() | TrialEnded():
                self._draw()
            case Won(Result(problem=problem)) | Failed(problem):
                self._running.pop(problem, None)
                self.close()

    def _draw(self) -> None:
        problem, (budget, started) = next(iter(self._running.items()))
        if self._bar is None:
            self._bar = _bar()
            self._bar.add_task(problem.shape, total=1, count="", best="ranking by the cost model")
            self._bar.start()
        state, (task,) = self._status.states[problem], self._bar.task_ids
        if isinstance(state, Unfinished) and state.trials:
            elapsed = monotonic() - started
            done = max(state.trials / (budget.trials or inf), elapsed / (budget.seconds or inf))
            self._bar.update(
                task,
                description=f"{problem.shape} finals" if done >= 1 else problem.shape,
                completed=min(done, 0.99),
                count=f"{state.trials}/{budget.trials}" if budget.trials else state.trials,
            )
            if best := state.unchecked_best:
                tile = KNOBS["tile"].format(best.config.tile)
                self._bar.update(task, best=f"best {_best_time(state)}, {best.config.family} {tile}")

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self.close()
        for state in self._status.unfinished if error is KeyboardInterrupt else ():
            if state.unchecked_best:
                console(stderr=True).print(
                    f"Stopped after {state.trials} trials, which are saved. The best so far, {_best_time(state)}, "
                    f"is {state.unchecked_best.config}. Run the same command to resume."
                )


def _best_time(state: Unfinished) -> str:
    assert state.unchecked_best and state.unchecked_best.time_us
    return f"{microseconds(state.unchecked_best.time_us)} µs {'measured' if state.measured else 'predicted'}"
