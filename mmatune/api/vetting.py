"""Finding, before any tuning, the rows of a workload that no kernel serves."""

from collections.abc import Callable, Sequence

from mmatune.api.brief import LOOSEST_DEFAULT, Brief
from mmatune.errors import InputError
from mmatune.problem import Problem
from mmatune.records import Workload, WorkloadShape
from mmatune.verify.accuracy import INPUTS, MAX_K, data_for
from mmatune.workload.rows import Reading

_CLEAR = 0.5  # of the error budget


def vet(workload: Workload, reading: Reading, brief_for: Callable[[Problem], Brief]) -> list[Brief]:
    """A brief for each shape, or an error that names every row that the reader or the rules refuse."""
    briefs = []
    for shape in workload.shapes:
        with reading.at(*_places(shape)):
            brief = brief_for(shape.problem)
            if shape.problem.k > MAX_K:
                raise InputError(f"K is {shape.problem.k}; the error model handles K up to {MAX_K}")
            _ = data_for(shape.problem, brief.inputs).fingerprint
            briefs.append(brief.feasible() if brief.legal.obstacles() else brief)
    reading.require_sound()
    return briefs


def vet_errors(workload: Workload, reading: Reading, briefs: Sequence[Brief]) -> None:
    """The same for the error budget.

    The error model takes most of a second for each K. Error grows with K, so once a sum is well within the
    budget, shorter ones of the same types are taken to be within it too.
    """
    cleared: set[tuple[str, ...]] = set()
    for shape, brief in sorted(
        zip(workload.shapes, briefs, strict=True), key=lambda pair: -pair[0].problem.k
    ):
        p = shape.problem
        if (kind := (p.a, p.b, p.acc, p.scales, p.a_layout, p.b_layout)) in cleared:
            continue
        with reading.at(*_places(shape)):
            unsplit = (config for config in brief.space.walk(["promote_k"]) if config.split_k == 1)
            # A budget that follows cuBLAS shrinks with K as the error does, until its cap.
            cap = LOOSEST_DEFAULT if brief.follows_cublas else brief.error_budget
            most = min(_CLEAR * cap, brief.error_budget)
            if brief.inputs in (None, *INPUTS) and any(brief.error(c) <= most for c in unsplit):
                cleared.add(kind)
    reading.require_sound()


def _places(shape: WorkloadShape) -> list[str]:
    return [use.where for use in shape.uses]
