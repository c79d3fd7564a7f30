"""Checks of kernels at any size. The tests run them small, and benchmarks/field_cases.py at full size."""

import numpy as np

from mmatune.codegen import generate
from mmatune.isa.types import TYPES
from mmatune.verify.emulator import emulate
from mmatune.verify.rules import check
from mmatune.verify.summation import Summation
from tests.kernels import plan_for, random_inputs

BF16 = {
    "wgmma": "instr=64x64x16 tile=64x64x64 warps=4x1 stages=2",
    "swapped": "instr=64x16x16 tile=128x16x64 warps=4x1 stages=2 swap=yes swizzle=32",
    "mma": "family=mma instr=16x8x16 tile=32x64x64 warps=2x2 stages=2",
    "wmma": "family=wmma instr=16x16x16 tile=32x64x64 warps=2x2 swizzle=none stages=2",
}
E4M3 = {
    "wgmma": "instr=64x64x32 tile=64x64x128 warps=4x1 stages=2",
    "swapped": "instr=64x16x32 tile=128x16x128 warps=4x1 stages=2 swap=yes",
    "mma": "family=mma instr=16x8x32 tile=32x64x128 warps=2x2 stages=2",
}
TINY_M = (1, 2, 17, 63, 65)


def passes(plan, ctas=None, **options):
    """The emulator makes a fault of any store outside the output or in its padding, and of any race."""
    assert check(plan) == []
    run = emulate(generate(plan), plan.launch(ctas), strict=True, **options)
    assert run.ok, (str(plan.config), run.faults, run.comparison)
    return run


def promotion_error(settings, shape, dtype, gpu, acc="f32"):
    """On positive inputs, once the output is seen to have the bits of that very promotion."""
    plan = plan_for(settings, shape, dtype, gpu, acc=acc, out_dtype="f32")
    a, b = random_inputs(plan.problem, 0, "uniform")
    run = passes(plan, inputs=(a, b))
    promised = Summation.of(plan).product(a[-8:].astype(np.float64), b.T[-8:].astype(np.float64))
    np.testing.assert_array_equal(run.output[-8:, -8:], TYPES["f32"].round(promised))
    return run.comparison.rel_error


def exact_on_small_integers(plan, grid=None, ctas=None, launches=None):
    """The output, of which what was written is exact."""
    a, b = random_inputs(plan.problem, 0, "integers")
    assert check(plan) == []
    run = emulate(generate(plan), plan.launch(grid), strict=True, inputs=(a, b), ctas=ctas, launches=launches)
    assert run.ok, (run.faults, run.comparison)
    seen = run.output != 0  # what no CTA wrote reads as zero
    assert seen.sum() > 0.9 * run.written
    rows, columns = (np.flatnonzero(seen.any(axis=axis)) for axis in (1, 0))
    part, exact = np.ix_(rows, columns), a[rows].astype(np.float64) @ b[:, columns].astype(np.float64)
    np.testing.assert_array_equal(run.output[part][seen[part]], exact[seen[part]])
    return run.output
