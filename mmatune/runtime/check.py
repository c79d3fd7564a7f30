"""Whether an output on the card is right.

Every element is scanned for poison and NaN, which needs no reference. The float64 product of a large
problem would take far longer than the timing, so its values are compared on a sample that meets every tile.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmatune.isa.types import TYPES
from mmatune.problem import Problem
from mmatune.runtime.buffers import Buffers, Slot
from mmatune.runtime.driver import Bytes
from mmatune.verify.compare import Reference

Indices = NDArray[np.intp]

# Up to these counts of output and input elements, every value is compared.
_WHOLE_OUTPUT, _WHOLE_INPUTS = 2**19, 2**23
_NARROW, _WIDE = 8, 32
_FEWEST_PICKS = 64


def sample_grids(problem: Problem, seed: int) -> list[tuple[Indices, Indices]]:
    """Pairs of (rows, columns) whose crossings meet every aligned 32x8 and 8x32 block, and the corners."""
    m, n = problem.m, problem.n
    if m * n <= _WHOLE_OUTPUT and (m + n) * problem.k <= _WHOLE_INPUTS:
        return [(np.arange(m), np.arange(n))]
    rng = np.random.default_rng(seed)
    bands = (_WIDE, _NARROW), (_NARROW, _WIDE)
    return [(_one_a_band(rng, m, rows), _one_a_band(rng, n, columns)) for rows, columns in bands]


def _one_a_band(rng: np.random.Generator, extent: int, band: int) -> Indices:
    """The place within each band is random, so that every lane and register of a fragment is met."""
    while band > 1 and extent < band * _FEWEST_PICKS:
        band //= 2
    starts = np.arange(0, extent, band)
    picks = np.minimum(starts + rng.integers(0, band, starts.size), extent - 1)
    return np.union1d(picks, [0, extent - 1])


def _bits(block: NDArray[Any], kind: str = "u") -> NDArray[Any]:
    return block.view(f"{kind}{block.itemsize}")


def _has_nan(block: NDArray[Any]) -> bool:
    """Two fast scans: negative NaNs are the largest unsigned patterns, positive ones the largest signed."""
    tops = (_bits(block, kind).max(keepdims=True).view(block.dtype) for kind in "ui")
    with np.errstate(invalid="ignore"):
        return any(np.isnan(top.astype(np.float64)).any() for top in tops)


def _first(mask: NDArray[np.bool_], first_row: int) -> str:
    row, column = np.unravel_index(np.argmax(mask), mask.shape)
    return f"C[{first_row + row}, {column}]"


def unwritten(block: NDArray[Any], first_row: int, poison_byte: int) -> str | None:
    poisoned = _bits(block) == int.from_bytes(bytes([poison_byte]) * block.itemsize)
    if not poisoned.any():
        return None
    return (
        f"{_first(poisoned, first_row)} was never written ({np.count_nonzero(poisoned)} of the "
        f"{block.size} elements in rows {first_row} to {first_row + len(block) - 1})"
    )


class Checker:
    """The reference for one problem's inputs, made once and used for every candidate."""

    def __init__(self, problem: Problem, a: NDArray[Any], b: NDArray[Any], seed: int) -> None:
        self._problem = problem
        self._grids = sample_grids(problem, seed)
        self._references = [Reference(a[rows], b[:, columns], problem) for rows, columns in self._grids]

    def flaw(self, buffers: Buffers, slot: Slot, staging: Bytes) -> str | None:
        """What is wrong with the slot's output, which was poisoned before the kernel ran."""
        if damage := buffers.guard_damage(slot):
            return damage
        out = TYPES[self._problem.out]
        samples = [np.empty((len(rows), len(columns)), out.storage) for rows, columns in self._grids]
        for first, block in buffers.read_output(slot, staging):
            if not out.is_float or _has_nan(block):
                if missing := unwritten(block, first, buffers.poison_byte):
                    return missing
                if out.is_float:
                    return f"{_first(block != block, first)} is NaN"
            for sample, (rows, columns) in zip(samples, self._grids, strict=True):
                low, high = np.searchsorted(rows, [first, first + len(block)])
                _bits(sample)[low:high] = _bits(block)[rows[low:high] - first].take(columns, axis=1)
        for sample, reference in zip(samples, self._references, strict=True):
            comparison = reference.compare(sample)
            if not comparison.ok:
                whole = sample.shape == (self._problem.m, self._problem.n)
                where = "" if whole else f"in a sample of {len(sample)} rows and {sample.shape[1]} columns, "
                return where + comparison.detail
        return None
