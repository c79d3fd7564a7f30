"""A projection as one kernel has to have it, or the reason why that kernel would get it wrong."""

import math

import numpy as np

from mmatune.errors import InputError
from mmatune.isa.types import E4M3, F32, TYPES, DType
from mmatune.problem import Problem
from mmatune.problem.weights import INT4_ZERO, LEAST_GROUP, MOST_GROUP
from mmatune.serve.checkpoints.formats import COLUMNS_AT_ONCE, Projection, format_of
from mmatune.serve.checkpoints.tensors import Array
from mmatune.verify.codes import require_finite_past_k, require_readable

_LARGEST_CODE = {"int4": 15, "s8": 128, "e4m3": E4M3.largest, "mxfp4": 6, "nvfp4": 6}
_LEAST_FP4 = 0.5
_MOST_ROUNDING = 2.0**-8  # bf16's, so more than this is underflow
_OTHER_GPTQ = {INT4_ZERO - 1: "gptq_v1", INT4_ZERO + 1: "gptq_v2"}


def fitted(layer: Projection, problem: Problem) -> dict[str, Array]:
    """Its columns of the problem's tensors, in their types and with N first."""
    weights, (n, k), taken = layer.format, layer.codes.shape, format_of(problem)
    if taken and weights != taken:
        option = "--dtype" if problem.scale_format and weights.scales else "--weights"
        raise InputError(
            f"the weights are {weights.name}, and the kernel takes {taken.name}; tune with {option} {weights.name}"
        )
    if k != problem.k:
        raise InputError(f"the weights have N = {n} and K = {k}, and the kernel is for {problem}")
    codes = layer.codes.view(problem.tensor("b").dtype.storage)
    require_readable(weights, problem.tensor("b"), "the weight", codes)
    require_readable(weights, problem.tensor("scale_b"), "the weights' scale", layer.scales)
    arrays, global_scale = (_for_the_instruction if problem.scale_format else _for_unpacking)(layer, problem)
    return {"b": codes, **arrays, **_of_the_epilogue(layer, global_scale, problem)}


def _for_the_instruction(layer: Projection, problem: Problem) -> tuple[dict[str, Array], Array | None]:
    """The scales, and a global scale that is A's times B's."""
    arrays = {"scale_b": layer.scales.view(problem.tensor("scale_b").dtype.storage)}
    if layer.global_scale is None or layer.input_scale is None:
        return arrays, layer.global_scale
    return arrays, layer.global_scale * layer.input_scale


def _for_unpacking(layer: Projection, problem: Problem) -> tuple[dict[str, Array], Array | None]:
    """The scales and zero points, and the global scale."""
    weights, (n, k) = layer.format, layer.codes.shape
    groups, scales, global_scale = _groups(layer, problem), layer.scales, layer.global_scale
    if not weights.scales:
        if problem.global_scale and global_scale is None and layer.group >= k and problem.acc == "f32":
            scales, global_scale = np.ones((n, 1)), scales[:, 0]  # which is not rounded to A's type
        scales = _rounded("a scale", scales, TYPES[problem.a])
    _require_in_range(layer, scales, TYPES[problem.a])
    arrays = {"scale_b": scales[:, groups]}

    if problem.zero_points:
        zeros = np.full(scales.shape, INT4_ZERO, np.uint8) if layer.zeros is None else layer.zeros
        arrays["zero_b"] = zeros[:, groups]
        require_readable(weights, problem.tensor("zero_b"), "the weights' zero point", zeros)
        require_finite_past_k(problem, scales[:, -1], zeros[:, -1])
    elif layer.zeros is not None and (layer.zeros != INT4_ZERO).any():
        other = layer.zeros.min() == layer.zeros.max() and _OTHER_GPTQ.get(int(layer.zeros.min()))
        raise InputError(
            f"the weights have zero points other than {INT4_ZERO}, and the kernel takes none; tune with --zero-points"
            + (f". All are {layer.zeros.min()}, so a GPTQ checkpoint may be {other}" if other else "")
        )
    return arrays, global_scale


def _of_the_epilogue(layer: Projection, global_scale: Array | None, problem: Problem) -> dict[str, Array]:
    arrays, n = {}, len(layer.codes)
    if problem.global_scale:
        arrays["global_scale"] = _rounded(
            "the global scale", np.ones(n) if global_scale is None else global_scale, F32
        )
    elif global_scale is not None and (global_scale != 1).any():
        raise InputError(
            "the weights have a global scale, and the kernel takes none; tune with --global-scale"
        )

    if layer.bias is not None and problem.bias:
        arrays["bias"] = _rounded("a bias", layer.bias, TYPES[problem.wide_out], may_underflow=True)
    elif layer.bias is not None and layer.bias.any():
        raise InputError("the layer has a bias, and the kernel adds none; tune with --bias, or leave it out")
    return arrays


def _groups(layer: Projection, problem: Problem) -> Array:
    """The checkpoint's group for each of the kernel's, which must lie within it."""
    theirs, ours = layer.group, problem.k_per_scale
    if theirs < problem.k and theirs % ours:
        size = math.gcd(theirs, MOST_GROUP)
        raise InputError(
            f"the weights have a scale for each {theirs} of K, and the kernel for each {ours}; "
            + (f"tune with --group-size {size}" if size >= LEAST_GROUP else "no kernel has such groups")
        )
    return np.arange(0, problem.k, ours) // theirs


def _rounded(name: str, values: Array, dtype: DType, *, may_underflow: bool = False) -> Array:
    exact = values.astype(np.float64)
    if not (is_finite := np.isfinite(exact)).all():
        raise InputError(f"{name} is {exact[~is_finite][0]}")
    if values.dtype == dtype.storage:
        return values
    result = dtype.encode(exact)
    if not (is_finite := np.isfinite(result)).all():
        raise _out_of_range(f"{name} of {exact[~is_finite][0]:g} overflows", dtype)
    if not may_underflow and _is_lost(exact, result):
        raise _out_of_range(f"{name} of at most {np.abs(exact).max():g} underflows", dtype)
    return result


def _is_lost(exact: Array, rounded: Array) -> bool:
    """By their norm, since quantisers give a tiny scale to a group of zeros."""
    return bool(np.linalg.norm(rounded.astype(np.float64) - exact) > _MOST_ROUNDING * np.linalg.norm(exact))


def _require_in_range(layer: Projection, scales: Array, dtype: DType) -> None:
    """Weights become A's type. Only columns whose scales could take a code too far are worked out."""
    weights = layer.format
    sizes = np.abs(weights.scale_values(scales))
    if weights.scale_bits and _is_lost(least := _LEAST_FP4 * sizes, dtype.encode(least)):
        raise _out_of_range(f"a scale of at most {sizes.max():g} underflows", dtype)
    suspects = np.flatnonzero(sizes.max(axis=1) * _LARGEST_CODE[weights.name] > dtype.largest)
    for first in range(0, len(suspects), COLUMNS_AT_ONCE):
        part = suspects[first : first + COLUMNS_AT_ONCE]
        zeros = None if layer.zeros is None else layer.zeros[part].T
        values = weights.dequantised(dtype.name, layer.codes[part].T, scales[part].T, zeros, layer.group)
        if not (is_finite := np.isfinite(values).all(axis=0)).all():
            column = part[~is_finite][0]
            raise _out_of_range(
                f"column {column} has a scale of {sizes[column].max():g}, and a weight overflows", dtype
            )


def _out_of_range(fault: str, dtype: DType) -> InputError:
    return InputError(f"{fault} {dtype.name}{'; tune with --dtype bf16' if dtype.name == 'f16' else ''}")
