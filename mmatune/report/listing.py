"""Stored searches, one to a line."""

from collections.abc import Sequence

from rich.console import Console

from mmatune.isa.types import FP8
from mmatune.options import DEFAULT_SAMPLER
from mmatune.report.console import microseconds
from mmatune.report.sections import Grid, Section, print_section
from mmatune.store.queries import Run

MARKS = "Times marked ~ are predicted by the cost model, not measured."
_RECENT = 30


def time_of(run: Run) -> str:
    return "-" if run.time_us is None else f"{'' if run.measured else '~'}{microseconds(run.time_us)}"


def short_problem(run: Run) -> str:
    """The output's type is left out where it is the usual one."""
    problem = run.problem
    usual = problem.out == ("bf16" if problem.a in FP8 else problem.a)
    return str(problem).replace(f" -> {problem.out}", "") if usual else str(problem)


def searches(title: str, runs: Sequence[Run]) -> Section:
    rows = []
    for run in runs:
        problem = short_problem(run) + (f", for {run.consumer}" if run.consumer else "")
        problem += "" if run.sampler == DEFAULT_SAMPLER else f", by {run.sampler}"
        problem += "" if run.finished else ", unfinished"
        day = run.started_at[:10]
        rows.append([str(run.id), day, run.target.gpu, f"{run.trials:,}", time_of(run), problem])
    headers = ["id", "last run", "card", "trials", "µs", "problem"]
    grid = Grid(headers, rows, left=("last run", "card", "problem"))
    return Section(title, [grid] if all(run.measured for run in runs) else [grid, MARKS])


def print_recent(out: Console, runs: Sequence[Run]) -> None:
    count = f"The last {_RECENT} of {len(runs):,}" if len(runs) > _RECENT else len(runs)
    print_section(out, searches(f"{count} searches", runs[-_RECENT:]))
    out.print("--search ID shows one in full and --all each; --list names every search.")
