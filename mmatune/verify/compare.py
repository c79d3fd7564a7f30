"""Random inputs, and the comparison of a kernel's output with float64."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmatune.errors import InputError
from mmatune.isa.types import F16, F64, TF32, TYPES, U8, DType, Floats
from mmatune.problem import Problem

Array = NDArray[Any]

DISTRIBUTIONS = ("normal", "uniform", "integers")
_MANY = 256  # elements, whose errors together say more than any one
_CHUNK = 2**20  # elements drawn at a time, so that a large matrix needs no float64 twin


@dataclass(frozen=True)
class Comparison:
    """`rel_error` is the Frobenius norm of the difference over that of the float64 product."""

    ok: bool
    rel_error: float
    detail: str


def draw(rng: np.random.Generator, shape: tuple[int, ...], dtype: DType, distribution: str) -> Array:
    """Values of `dtype` from normal(0, 1), uniform(0, 1) or the integers -2 to 2.

    An integer type spreads the first two over its whole range.
    """
    if distribution not in DISTRIBUTIONS:
        raise InputError(f"unknown distribution {distribution!r}; use {', '.join(DISTRIBUTIONS)}")
    values = np.empty(shape, dtype.storage)
    flat = values.reshape(-1)
    for start in range(0, flat.size, _CHUNK):
        chunk = flat[start : start + _CHUNK]
        if distribution == "integers":
            chunk[:] = rng.integers(0 if dtype is U8 else -2, 3, chunk.size, np.int8).astype(np.float32)
        elif not dtype.is_float:
            lowest = 0 if distribution == "uniform" else np.iinfo(dtype.storage).min
            chunk[:] = rng.integers(lowest, int(dtype.largest), chunk.size, endpoint=True)
        else:
            sample = rng.standard_normal if distribution == "normal" else rng.random
            real = sample(chunk.size, dtype=np.float64 if dtype is F64 else np.float32)
            chunk[:] = dtype.encode(real) if dtype is TF32 else real
    return values


def random_inputs(problem: Problem, seed: int, distribution: str = "normal") -> tuple[Array, Array]:
    """A (MxK) and B (KxN) in their storage types, each a view of memory in the problem's layout."""
    rng = np.random.default_rng(seed)
    a, b = (draw(rng, problem.stored_shape(t), TYPES[problem.dtype(t)], distribution) for t in "ab")
    return (a if problem.a_layout == "row" else a.T), (b if problem.b_layout == "row" else b.T)


def stored(problem: Problem, tensor: str, array: Array) -> Array:
    """A logical matrix as it lies in memory."""
    layout = {"a": problem.a_layout, "b": problem.b_layout, "c": "row"}[tensor]
    return np.ascontiguousarray(array if layout == "row" else array.T)


class Reference:
    """The float64 product of `a` (RxK) and `b` (KxC), and how far a right kernel may be from it."""

    def __init__(self, a: Array, b: Array, problem: Problem) -> None:
        x, y = a.astype(np.float64), b.astype(np.float64)
        self.exact: Floats = x @ y
        out = TYPES[problem.out]
        slack, one_sign = _accumulation_slack(x, y, self.exact, problem)
        # fp8's slack is so wide that a small error in every element would pass. Few come near their bound.
        self._most_in_all = np.inf
        if TYPES[problem.a].size == 1 and problem.acc == "f32" and self.exact.size >= _MANY:
            cast = out.round(self.exact) - self.exact
            self._most_in_all = float(
                1.5 * np.linalg.norm(cast) + np.linalg.norm(slack * (0.1 + one_sign / 2))
            )
        # Rounding is monotonic, so the output lies between the rounded ends of the interval.
        self._low, self._high = (out.encode(self.exact + s).astype(np.float64) for s in (-slack, slack))

    def compare(self, got: Array) -> Comparison:
        with np.errstate(invalid="ignore", over="ignore"):
            values = got.astype(np.float64)
            right = (values >= self._low) & (values <= self._high)
            wrong = ~(right | (np.isnan(values) & np.isnan(self.exact)))
            difference = np.abs(values - self.exact)
            rel_error = float(np.linalg.norm(difference) / (np.linalg.norm(self.exact) or 1.0))
        if not wrong.any() and np.linalg.norm(difference) > self._most_in_all:
            most = self._most_in_all / np.linalg.norm(self.exact)
            detail = f"no one element is far out, but the relative error is {rel_error:.2g}, and {most:.2g} is the most"
            return Comparison(False, rel_error, detail)
        if not wrong.any():
            return Comparison(True, rel_error, f"all {got.size} elements match float64")
        worst = np.argmax(np.where(wrong, np.nan_to_num(difference, nan=np.inf), -1))
        row, column = np.unravel_index(worst, got.shape)
        return Comparison(
            False,
            rel_error,
            f"{np.count_nonzero(wrong)} of {got.size} elements are wrong; [{row}, {column}] is "
            f"{values[row, column]:.8g} where float64 gives {self.exact[row, column]:.8g}",
        )


def compare(got: Array, a: Array, b: Array, problem: Problem) -> Comparison:
    """Compare `got` (RxC) with the product of `a` (RxK) and `b` (KxC): any rows and columns will do."""
    return Reference(a, b, problem).compare(got)


def _accumulation_slack(a: Floats, b: Floats, exact: Floats, problem: Problem) -> tuple[Floats, Floats]:
    """For each element, the error that any order of summation stays within, and how far its terms have one sign.

    A step loses less than one unit in the last kept place of the running sum. Losses of both signs
    add like a random walk, losses of one sign add up, and a worst-case bound for all of them would
    be wide enough to hide a dropped K step.
    """
    acc, k = TYPES[problem.acc], a.shape[1]
    if not acc.is_float:
        return np.zeros_like(exact), np.zeros_like(exact)
    with np.errstate(invalid="ignore"):
        mass = np.abs(a) @ np.abs(b)
        peak = np.minimum(np.abs(exact) + 4 * np.sqrt((a * a) @ (b * b)), mass)
        one_sign = np.abs(exact) / np.where(mass > 0, mass, 1)
    if acc is F64:
        return np.asarray(2.0**-52 * k * peak), one_sign
    size = TYPES[problem.a].size
    aligned_bits = 13 if size == 1 else 24
    blocks = -(-k * size // 16)
    cut_terms = 2.0**-aligned_bits * (2 * np.sqrt(k) + 4 + k * one_sign)
    conversions = (
        2.0**-11 * (2 * np.sqrt(blocks) + blocks * one_sign**2 / 8) if acc is F16 else 2.0**-23 * blocks
    )
    slack = peak * (cut_terms + conversions) + 2.0 ** (acc.min_exponent - acc.fraction_bits) * blocks
    if all(np.array_equal(v, np.rint(v)) for v in (a, b)):
        slack[peak < 2 ** min(aligned_bits, acc.fraction_bits)] = 0  # small integers lose nothing
    return np.where(np.isfinite(exact), slack, 0), one_sign
