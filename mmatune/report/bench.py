"""The report of `mmatune bench`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import geometric_mean
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table

from mmatune.bench.published import CREDIT
from mmatune.problem import Problem
from mmatune.report.console import fields, microseconds, table

if TYPE_CHECKING:
    from mmatune.bench.scorecard import BenchResult, Goal, Scorecard

# For a peer whose name is long or does not say enough: its column's header, and what that means.
_LEGEND = {
    "cublas-fast-accum": ("fast", "cuBLAS with fp8 fast accumulation, which is less exact than the rest"),
    "cublas-dequantised": ("cublas16", "cuBLAS in A's 16-bit type, on weights dequantised beforehand"),
    "cublaslt-dequantised": ("lt16", "cuBLASLt's best in A's 16-bit type, on weights dequantised beforehand"),
    "grouped-mm": ("torch", "PyTorch's grouped product, and its other launches for what we fuse"),
    "grouped-mm-dequantised": (
        "torch16",
        "PyTorch's grouped product and other launches, on dequantised weights",
    ),
}
_WIDTH = 80
_VERDICTS = {True: "met", False: "missed", None: "undecided"}


def _remarks(problem: Problem) -> str:
    """What the shape and the types leave unsaid."""
    return str(problem).partition(" (")[2].removesuffix(")")


def _is_marked(problem: Problem) -> bool:
    return bool(_remarks(problem) or problem.weights)


def _type(problem: Problem) -> str:
    """Weights are marked as such, since e4m3 and s8 are also types of A."""
    return f"w:{problem.weights}" if problem.weights else problem.a


def print_suite(out: Console, problems: Sequence[Problem], purposes: Mapping[str, str]) -> None:
    types = defaultdict(list)
    for problem in problems:
        types[problem.shape, _remarks(problem)].append(
            f"{problem.a} x {problem.weights}" if problem.weights else problem.a
        )
    rows = table("shape", "types", "stands for", left=("types", "stands for"))
    for (shape, remarks), names in types.items():
        rows.add_row(
            shape, (", " if " " in names[0] else " ").join(names), remarks or purposes.get(shape, "")
        )
    out.print(rows)
    out.print(f"{len(problems)} in all.")


def print_bench(out: Console, card: Scorecard) -> None:
    if card.results:
        target = card.results[0].target
        out.print(f"Measured on {target.device}, driver {target.driver}.")
        out.print("A ratio is the peer's time over ours: above 1.00x, mmatune is faster.")
        out.print("The roofline comes from the card's quoted peaks; share is its time over ours.\n")
        figures = _figures(card)
        needed = out.measure(figures, options=out.options.update_width(2 * _WIDTH)).maximum
        if needed > min(out.width, _WIDTH):
            figures.padding = 0
        out.print(figures)
        for result in card.results:
            if _is_marked(result.problem):
                out.print(f"* {result.problem}")
            if result.published_h800_us:
                out.print(f"  {microseconds(result.published_h800_us)} µs is {CREDIT}")
        if any(result.invariance for result in card.results):
            out.print("= is batch-invariant, and its peers need not be")
        out.print()
        out.print(fields(_summary(card)))
        out.print()
    untimed = defaultdict(list)
    for result in card.results:
        for baseline in result.baselines:
            if baseline.ratio is None:
                untimed[baseline.name, baseline.detail].append(result.problem)
    for (name, detail), problems in untimed.items():
        where = problems[0] if len(problems) == 1 else f"{len(problems)} shapes"
        out.print(f"{name} was not timed on {where}: {detail}")
    alone = [result.problem for result in card.results if not result.ratios]
    for problem in alone if len(alone) < len(card.results) else ():
        out.print(f"No library was timed on {problem}.")
    for failure in card.failures:
        out.print(f"{failure.problem} failed: {failure.detail}", style="red")


def _figures(card: Scorecard) -> Table:
    peers = list(card.standings)
    rows = table(
        "shape", "type", "µs", "roofline", "share", *(_LEGEND.get(peer, [peer])[0] for peer in peers)
    )

    def ratios(results: Sequence[BenchResult]) -> list[str]:
        columns = ([r.ratios[peer] for r in results if peer in r.ratios] for peer in peers)
        share = geometric_mean(result.roofline_us / result.time_us for result in results)
        return [f"{share:.0%}", *(f"{geometric_mean(each):.2f}x" if each else "-" for each in columns)]

    by_type = defaultdict(list)
    for result in card.results:
        problem = result.problem
        by_type[_type(problem)].append(result)
        times = microseconds(result.time_us), microseconds(result.roofline_us)
        shape = f"{problem.shape}*" if _is_marked(problem) else problem.shape
        rows.add_row(f"{shape}=" if result.invariance else shape, _type(problem), *times, *ratios([result]))
    means = {**by_type, "all": card.results} if len(by_type) > 1 else by_type
    for name, results in means.items():
        rows.add_row("geometric mean", name, "", "", *ratios(results), style="bold")
    return rows


def _summary(card: Scorecard) -> dict[str, str]:
    worst = [f"{s.worst:.3f}x {peer}, on {s.worst_problem}" for peer, s in card.standings.items()]
    summary = {"Worst": "\n".join(worst)} if worst else {}
    summary["Goals"] = "\n".join(map(_goal, card.goals))
    summary["Shapes"] = f"{len(card.results)} of {card.shapes} have a result"
    if resumed := sum(bool(result.trials.reused) for result in card.results):
        summary["Shapes"] += f"; {resumed} drew on earlier searches"
    return summary | dict(_LEGEND[peer] for peer in card.standings if peer in _LEGEND)


def _goal(goal: Goal) -> str:
    value = "no figure" if goal.value is None else f"{goal.value:.{3 if goal.unit == 'x' else 1}f}{goal.unit}"
    return f"{goal.name}: {_VERDICTS[goal.met]} ({value})"
