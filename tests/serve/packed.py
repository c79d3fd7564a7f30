"""Reading back what `pack_weights` gives, with no card."""

import numpy as np

from mmatune.api import Tuned
from mmatune.verify.operands import from_memory
from tests.kernels import plan_for
from tests.serve.bundles import MMA, result_for


def tuned(n, k, weights="int4", dtype="f16", **options):
    """Packing reads only its problem."""
    return Tuned(result_for(plan_for(MMA, f"8x{n}x{k}", dtype, weights=weights, **options)), ())


def logical(problem, packed):
    return {name: from_memory(problem, name, array.tobytes()) for name, array in packed.items()}


def weights_of(kernel, packed):
    """The values that the kernel multiplies by, as copies x K x N."""
    problem = kernel.result.problem
    if problem.scale_format:
        arrays = logical(problem, packed | {"b": packed["b"].swapaxes(-1, -2)})
        scales = arrays["scale_b"].astype(np.float64).repeat(problem.scale_format.size, 2).swapaxes(1, 2)
        return arrays["b"].astype(np.float64) * scales * arrays.get("global_scale", 1)
    arrays, group = logical(problem, packed), problem.group_size or problem.k
    values = problem.weight_format.dequantised(
        problem.a, arrays["b"], arrays["scale_b"], arrays.get("zero_b"), group
    )
    return values.astype(np.float64) * arrays.get("global_scale", 1)
