"""Compares what a GEMM wrote with float64, and counts it."""

import math
from collections.abc import Mapping

import numpy as np

from mmatune.problem import Problem
from mmatune.verify.compare import Comparison, Computed, Reference, compare_batch
from mmatune.verify.emulator.storage.memory import PAGE, Allocation, Array

Inputs = Mapping[str, Array | Computed]
Counted = tuple[Comparison, int]


def _within(problem: Problem, batch: int) -> str:
    return f"in product {batch}, " if problem.batch > 1 else ""


def compare_all(c: Allocation, output: Array, problem: Problem, inputs: Inputs, drawn: bool) -> Counted:
    defined = c.defined[: c.nbytes].reshape(problem.batch, problem.m, -1, output.itemsize)
    written = defined[:, :, : problem.n].all(axis=3)
    count = int(np.count_nonzero(written))
    whole = compare_batch(problem, inputs, output, drawn=drawn)
    if count < written.size:
        batch, row, column = map(int, np.unravel_index(np.argmin(written), written.shape))
        missing = f"{written.size - count} of {written.size} elements were never written"
        first = f"{_within(problem, batch)}at [{row}, {column}]"
        return Comparison(False, whole.rel_error, f"{missing}, the first {first}"), count
    return whole, count


def compare_written(c: Allocation, output: Array, problem: Problem, inputs: Inputs, drawn: bool) -> Counted:
    """Compare rectangles: the rows of a product in which the same columns were written go together."""
    size = output.itemsize
    pieces = [
        np.flatnonzero(c.defined[page * PAGE : (page + 1) * PAGE : size]) + page * PAGE // size
        for page in sorted(c.pages_written)
    ]
    if not pieces:
        return Comparison(False, math.nan, "the chosen CTAs wrote nothing"), 0
    rows, columns = np.divmod(np.concatenate(pieces), problem.tensor("c").leading)
    distinct, starts = np.unique(rows, return_index=True)
    rectangles: dict[tuple[int, bytes], list[int]] = {}
    for row, part in zip(distinct.tolist(), np.split(columns, starts[1:]), strict=True):
        rectangles.setdefault((row // problem.m, part.tobytes()), []).append(row % problem.m)
    worst = 0.0
    for (batch, key), chosen in rectangles.items():
        down, part = np.array(chosen), np.frombuffer(key, columns.dtype)
        reference = Reference.of(problem, inputs, batch, down, part)
        result = reference.compare(output[batch][np.ix_(down, part)], drawn=drawn)
        if not result.ok:
            where = f"{_within(problem, batch)}counting from [{chosen[0]}, {part[0]}]"
            return Comparison(False, result.rel_error, f"{where}, {result.detail}"), len(rows)
        worst = max(worst, result.rel_error)
    return Comparison(True, worst, f"all {len(rows)} elements written match float64"), len(rows)
