"""A config's error, from the bit-exact model of the tensor cores."""

from dataclasses import dataclass
from functools import cache, lru_cache
from math import isqrt

import numpy as np
from numpy.typing import NDArray

from mmatune.errors import InputError
from mmatune.isa.types import TYPES, Floats
from mmatune.plan import Plan
from mmatune.verify.compare import draw
from mmatune.verify.numerics import dot

INPUTS = ("normal", "uniform")
MAX_K = 2**20  # the model walks all of K, which takes seconds at this size
_PRODUCTS = 2**22  # sampled for each distribution: 32 x 32 outputs at K = 4096


@dataclass(frozen=True)
class Summation:
    """Everything about a kernel that decides the bits of its accumulators."""

    arch: str
    family: str
    a: str
    b: str
    acc: str
    promote_k: int | None
    split_length: int | None = None

    @classmethod
    def of(cls, plan: Plan) -> "Summation":
        """Under stream-K each tile is split its own way, or not at all, so it is given the unsplit sum."""
        problem, config = plan.problem, plan.config
        length = plan.passes * plan.body_k
        promote_k = config.promote_k if config.promote_k is not None and config.promote_k < length else None
        split_length = length if config.split_k > 1 else None
        return cls(plan.gpu.arch, config.family, problem.a, problem.b, problem.acc, promote_k, split_length)

    def product(self, a: Floats, b: Floats) -> Floats:
        """What the kernel accumulates for `a` (..., R, K) and `b` (..., C, K), before the output's cast."""
        length = self.split_length or a.shape[-1]
        splits = self._unsplit(_in_runs(a, length), _in_runs(b, length))
        return np.asarray(np.add.accumulate(splits)[-1], np.float64)  # one f32 add after another

    def _unsplit(self, a: Floats, b: Floats) -> NDArray[np.float32]:
        k = a.shape[-1]
        length = min(self.promote_k or k, k)
        runs_a, runs_b = _in_runs(a, length)[..., :, None, :], _in_runs(b, length)[..., None, :, :]
        total = np.zeros(np.broadcast_shapes(runs_a.shape, runs_b.shape)[1:-1], np.float32)
        batch = max(
            1, 2**14 // total.size
        )  # runs to a call: enough to pay for it, few enough to stay in cache
        for first in range(0, len(runs_a), batch):
            x, y = runs_a[first : first + batch], runs_b[first : first + batch]
            for partial in dot(
                x, y, 0, arch=self.arch, family=self.family, dtype=self.a, b_dtype=self.b, acc=self.acc
            ):
                total += partial.astype(np.float32)
        return total


def _in_runs(values: Floats, length: int) -> Floats:
    """Cut K into runs of `length`, along a new first axis. Zeros fill the last, as TMA's do."""
    padded = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % length)])
    return np.moveaxis(padded.reshape(*values.shape[:-1], -1, length), -2, 0)


@cache
def relative_error(summation: Summation, k: int, inputs: str | None = None) -> float:
    """The Frobenius norm of the error over that of the float64 product, on sampled outputs.

    With no `inputs` it is the worse of normal and uniform: cuts toward zero cancel among terms of
    both signs, and add up among positive ones.
    """
    if k > MAX_K:
        raise InputError(f"K is {k}; the error model handles K up to {MAX_K}")
    if inputs not in (None, *INPUTS):
        raise InputError(f"unknown inputs {inputs!r}; use {' or '.join(INPUTS)}")
    a, b = _samples(summation.a, summation.b, k)
    chosen = slice(None) if inputs is None else [INPUTS.index(inputs)]
    a, b = a[chosen], b[chosen]
    exact = np.einsum("drk,dck->drc", a, b)  # too small for BLAS, whose threads stall on a busy machine
    errors = np.linalg.norm(summation.product(a, b) - exact, axis=(1, 2)) / np.linalg.norm(exact, axis=(1, 2))
    return float(errors.max())


@lru_cache(maxsize=1)
def _samples(a: str, b: str, k: int) -> tuple[Floats, Floats]:
    side = min(max(isqrt(_PRODUCTS // k), 3), 32)
    rng = np.random.default_rng(0)
    x, y = (np.stack([draw(rng, (side, k), TYPES[t], d) for d in INPUTS]).astype(np.float64) for t in (a, b))
    return x, y
