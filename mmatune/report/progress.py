"""The live progress bar, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column

from mmatune.config import KNOBS
from mmatune.problem import Problem
from mmatune.records import Trial
from mmatune.report.console import console, microseconds


def _bar() -> Progress:
    errors = console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=12),
        MofNCompleteColumn(),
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
        task = bar.add_task(name, total=None, best="")
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextmanager
def watching(problem: Problem, trials: int | None, measured: bool) -> Iterator[Callable[[Trial], None]]:
    """Gives the function to call with each trial. Ctrl-C leaves the best so far on the screen."""
    kind = "measured" if measured else "predicted"
    best: Trial | None = None
    best_us, count = 0.0, 0

    def on_trial(trial: Trial) -> None:
        nonlocal best, best_us, count
        count += trial.counts
        if trial.time_us is not None and (best is None or trial.time_us < best_us):
            best, best_us = trial, trial.time_us
            tile = KNOBS["tile"].format(trial.config.tile)
            bar.update(task, best=f"best {microseconds(best_us)} µs {kind}, {tile}")
        bar.update(task, completed=count)

    try:
        with _bar() as bar:
            task = bar.add_task(problem.shape, total=trials, best="")
            yield on_trial
    except KeyboardInterrupt:
        if best:
            console(stderr=True).print(
                f"Stopped after {count} trials, which are saved. The best so far, {microseconds(best_us)} µs "
                f"{kind}, is {best.config}. Run the same command to resume."
            )
        raise
