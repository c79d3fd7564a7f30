"""Stored searches, one to a line."""

from collections.abc import Sequence

from mmatune.isa.types import FP8
from mmatune.report.console import microseconds
from mmatune.report.sections import Grid, Section
from mmatune.store.queries import Run

MARKS = "Times marked ~ are predicted by the cost model, not measured."


def time_of(run: Run) -> str:
    return "-" if run.time_us is None else f"{'' if run.measured else '~'}{microseconds(run.time_us)}"


def short_problem(run: Run) -> str:
    """The output's type is left out where it is the usual one."""
    problem = run.problem
    usual = problem.out == ("bf16" if problem.a in FP8 else problem.a)
    return str(problem).replace(f" -> {problem.out}", "") if usual else str(problem)


def searches(title: str, runs: Sequence[Run]) -> Section:
    rows = [
        [
            str(run.id),
            run.started_at[:10],
            run.target.gpu,
            f"{run.trials:,}",
            time_of(run),
            short_problem(run)
            + (f", for {run.consumer}" if run.consumer else "")
            + ("" if run.finished else ", unfinished"),
        ]
        for run in runs
    ]
    grid = Grid(
        ["id", "last run", "card", "trials", "µs", "problem"], rows, left=("last run", "card", "problem")
    )
    return Section(title, [grid] if all(run.measured for run in runs) else [grid, MARKS])
