"""What each kind of checkpoint means by its tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from mmatune.arithmetic import ceil_div
from mmatune.errors import InputError
from mmatune.isa.types import E4M3, U4, U8
from mmatune.problem import Problem, TensorSpec, parse_input_type
from mmatune.problem.weights import WEIGHTS, WeightFormat
from mmatune.serve.checkpoints.tensors import FLOATS, Array, Tensors, require_shape
from mmatune.verify.codes import as_held

COLUMNS_AT_ONCE = 128  # wherever codes become floats

_E4M3 = E4M3.storage.name
_LEAST_BLOCK, _MOST_BLOCK = 16, 256  # along N. Scales that imply another size were cut or transposed
_WORDS = ("int32", "uint32")
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # those of a word's eight columns
_INTEGERS = {4: WEIGHTS["int4"], 8: WEIGHTS["s8"]}
_MXFP8 = WeightFormat("mxfp8", E4M3, U8, 32, scale_bits=WEIGHTS["mxfp4"].scale_bits)
_MICROSCALED = {parse_input_type(each.name): each for each in (WEIGHTS["nvfp4"], WEIGHTS["mxfp4"], _MXFP8)}
_GPT_OSS = {"gate_up_proj_": True, "mlp1_": True, "down_proj_": False, "mlp2_": False, "": False}


@dataclass(frozen=True)
class Projection:
    """A linear layer, with N first in every array. `scales` and `zeros` have a column for each `group` of K.

    The types are the format's own, but for scales that the kernel has in A's type, which are any floats.
    `input_scale` is A's global scale, for a kernel whose A is nvfp4.
    """

    format: WeightFormat
    codes: Array
    scales: Array
    group: int
    zeros: Array | None = None
    global_scale: Array | None = None
    bias: Array | None = None
    is_interleaved: bool = False  # whether gate and up are known to alternate along N
    input_scale: float | None = None


class Checkpoint(NamedTuple):
    """The codes have one of the `names`, and so many `axes` for one expert."""

    read: Callable[[Tensors, Problem], Projection]
    names: tuple[str, ...]
    axes: int = 2


def format_of(problem: Problem) -> WeightFormat | None:
    """Of the weights that its kernel takes, if checkpoints have such."""
    return problem.weight_format or _MICROSCALED.get((problem.b, problem.scales))


def _awq(tensors: Tensors, problem: Problem) -> Projection:
    codes, zeros = (
        _fields(tensors.read(name, *_WORDS, axes=2), 4, _AWQ_NIBBLES).T for name in ("qweight", "qzeros")
    )
    scales = tensors.read("scales", *FLOATS, axes=2)
    require_shape("scales", scales, (len(scales), len(codes)))
    if zeros.shape != scales.T.shape:
        raise InputError(f"qzeros has {zeros.T.shape} zero points, and scales has the shape {scales.shape}")
    group = _block("scales", codes.shape[1], len(scales), may_be_cut=False)
    return Projection(WEIGHTS["int4"], codes, scales.T, group, zeros, bias=_bias(tensors, len(codes)))


def _gptq(tensors: Tensors, problem: Problem, *, added: int) -> Projection:
    words, zero_words = (tensors.read(name, *_WORDS, axes=2) for name in ("qweight", "qzeros"))
    scales, n = tensors.read("scales", *FLOATS, axes=2), words.shape[1]
    require_shape("scales", scales, (len(scales), n))
    bits = _bits("qzeros", n, zero_words.shape[1], problem)
    require_shape("qzeros", zero_words, (len(scales), zero_words.shape[1]))
    codes, zeros = _fields(words.T, bits), (_fields(zero_words, bits)[:, :n].T + added) & (2**bits - 1)
    k = codes.shape[1]
    if "g_idx" in tensors:
        of_each = require_shape("g_idx", tensors.read("g_idx", "int32", "int64", is_shared=True), (k,))
        group = max(int(np.count_nonzero(of_each == 0)), 1)
        if ceil_div(k, group) != len(scales) or (of_each != np.arange(k) // group).any():
            raise _activation_order("g_idx")
    else:
        group = _block("scales", k, len(scales), may_be_cut=True)
    return _integers(bits, codes, scales.T, group, zeros, _bias(tensors, n))


def _compressed_tensors(tensors: Tensors, problem: Problem) -> Projection:
    if "weight_g_idx" in tensors:
        raise _activation_order("weight_g_idx")
    if "weight_packed" not in tensors:
        return _bytes(tensors, tensors.read("weight", _E4M3, "int8", axes=2), "weight_scale", problem)
    packed = tensors.read("weight_packed", *_WORDS, "uint8", axes=2)
    if packed.dtype == np.uint8:
        return _fp4(
            tensors, packed, problem, ("weight_global_scale", "input_global_scale"), are_divisors=True
        )
    n, k = len(packed), problem.k
    if "weight_shape" in tensors:
        stated = tensors.read("weight_shape", "int32", "int64", is_shared=True).reshape(-1).tolist()
        if stated[-2:-1] != [n] or stated[-1] < 1:
            raise InputError(f"weight_shape is {stated}, and weight_packed has the shape {packed.shape}")
        k = stated[-1]
    bits = _bits("weight_packed", k, packed.shape[1], problem)
    (scales, group), zeros = _scales(tensors, "weight_scale", n, k), None
    if "weight_zero_point" in tensors:
        zeros = tensors.read("weight_zero_point", *_WORDS, "int8")
        if zeros.dtype == np.int8:  # as a single one is, and as all were in early releases
            zeros = np.broadcast_to(zeros.reshape(()), scales.shape) if zeros.size == 1 else zeros
            zeros = require_shape("weight_zero_point", zeros, scales.shape).view(np.uint8) + 2 ** (bits - 1)
        else:
            require_shape("weight_zero_point", zeros, (ceil_div(n * bits, 32), scales.shape[1]))
            zeros = _fields(zeros.T, bits)[:, :n].T
    return _integers(bits, _fields(packed, bits)[:, :k], scales, group, zeros, _bias(tensors, n))


def _modelopt(tensors: Tensors, problem: Problem, of_inputs: str = "input_scale") -> Projection:
    weight = tensors.read("weight", "uint8", _E4M3, "int8", axes=2)
    if weight.dtype == np.uint8:
        return _fp4(tensors, weight, problem, ("weight_scale_2", of_inputs), are_divisors=False)
    return _bytes(tensors, weight, "weight_scale", problem)


def _block_fp8(tensors: Tensors, problem: Problem) -> Projection:
    """Despite its name, the scale multiplies."""
    name = tensors.first_of("weight_scale_inv", "weight_scale")
    return _bytes(tensors, tensors.read("weight", _E4M3, axes=2), name, problem)


def _gpt_oss(tensors: Tensors, problem: Problem) -> Projection:
    start, *others = (each for each in _GPT_OSS if f"{each}blocks" in tensors)
    if others:
        raise InputError(
            f"{start}blocks and {others[0]}blocks are two products; pack each for its own kernel"
        )
    weights, blocks = WEIGHTS["mxfp4"], tensors.read(f"{start}blocks", "uint8", axes=3)
    n, groups, group = *blocks.shape[:2], weights.group_size or 0
    require_shape(f"{start}blocks", blocks, (n, groups, group // 2))
    scales = require_shape(f"{start}scales", tensors.read(f"{start}scales", "uint8"), (n, groups))
    codes, bias = _fields(blocks.reshape(n, -1), 4), _bias(tensors, n, f"{start}bias")
    return Projection(weights, codes, scales, group, bias=bias, is_interleaved=_GPT_OSS[start])


def _logical(tensors: Tensors, problem: Problem) -> Projection:
    """As `mmatune emulate` takes them: with K first, but for mx and nv scales."""
    weights, spec = format_of(problem), problem.tensor("scale_b")
    assert weights
    codes = _exactly(weights, replace(problem.tensor("b"), dtype=weights.codes), tensors.read("b", axes=2).T)
    (n, k), scales = codes.shape, np.atleast_2d(tensors.read("scale_b"))
    group = weights.group_size or _block("scale_b", k, len(scales), may_be_cut=True)
    if problem.scale_format:
        require_shape("scale_b", scales, (n, ceil_div(k, group)))
    else:
        scales = require_shape("scale_b", scales, (ceil_div(k, group), n)).T
    zeros = global_scale = None
    if "zero_b" in tensors and weights.takes_zero_points:
        given = require_shape("zero_b", np.atleast_2d(tensors.read("zero_b")), scales.T.shape)
        zeros = _exactly(weights, replace(spec, name="zero_b", dtype=U4), given.T).view(np.uint8)
    if "global_scale" in tensors:
        global_scale = _of_columns(tensors, "global_scale", n)
    scales = _exactly(weights, replace(spec, dtype=weights.scales), scales) if weights.scales else scales
    return Projection(weights, codes, scales, group, zeros, global_scale, _bias(tensors, n))


CHECKPOINTS = {
    "awq": Checkpoint(_awq, ("qweight",)),
    "gptq_v1": Checkpoint(partial(_gptq, added=1), ("qweight",)),
    "gptq_v2": Checkpoint(partial(_gptq, added=0), ("qweight",)),
    "compressed-tensors": Checkpoint(_compressed_tensors, ("weight_packed", "weight")),
    "gpt-oss": Checkpoint(_gpt_oss, tuple(f"{each}blocks" for each in _GPT_OSS), axes=3),
    "modelopt": Checkpoint(_modelopt, ("weight",)),
    "quark": Checkpoint(partial(_modelopt, of_inputs="input_scale_2"), ("weight",)),
    "fp8": Checkpoint(_block_fp8, ("weight",)),
    "logical": Checkpoint(_logical, ("b",)),
}


def _fields(words: Array, bits: int, order: list[int] | None = None) -> Array:
    """A byte for each of the numbers that are packed along the last axis, lowest first or in a word's `order`."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 4:
        data = np.stack([data & 0xF, data >> 4], axis=-1)
    if order:
        data = data.reshape(-1, len(order)).take(order, axis=1)
    return data.reshape(len(words), -1)


def _bits(name: str, count: int, words: int, problem: Problem) -> int:
    """Of each of so many numbers. If there are too few to tell, the kernel's own."""
    for bits in problem.tensor("b").dtype.bits, *_INTEGERS:
        if ceil_div(count * bits, 32) == words:
            return bits
    raise InputError(f"{name} has {words} words for {count} numbers, which must have 4 or 8 bits each")


def _block(name: str, extent: int, count: int, *, may_be_cut: bool) -> int:
    """The size of each of so many blocks. If the last one `may_be_cut` short, 192 in two is 128 and not 96."""
    power = 1 << (ceil_div(extent, count) - 1).bit_length()
    sizes = [power] if ceil_div(extent, power) == count else []
    if extent % count == 0:
        sizes.insert(may_be_cut and count > 1, extent // count)
    if not sizes:
        raise InputError(f"{name} has {count} values for {extent} weights, which no size of group gives")
    return sizes[0]


def _activation_order(name: str) -> InputError:
    return InputError(
        f"{name} does not keep each group's weights together along K, and no kernel follows activation order "
        f"(desc_act); quantise without it, or sort the weights and A's columns by {name}"
    )


def _integers(
    bits: int, codes: Array, scales: Array, group: int, zeros: Array | None, bias: Array | None
) -> Projection:
    """From codes and zero points that have no sign."""
    if bits == 8:
        if zeros is not None and (zeros != 128).any():
            raise InputError(
                "the 8-bit weights have zero points other than 128, and only int4 kernels take any"
            )
        codes, zeros = (codes ^ 128).view(np.int8), None
    return Projection(_INTEGERS[bits], codes, scales, group, zeros, bias=bias)


def _bytes(tensors: Tensors, codes: Array, scale: str, problem: Problem) -> Projection:
    _require_symmetric(tensors)
    (n, k), group = codes.shape, _MXFP8.group_size or 0
    if problem.scale_format and codes.dtype == E4M3.storage:
        scales = require_shape(scale, tensors.read(scale, "uint8"), (n, ceil_div(k, group)))
        return Projection(_MXFP8, codes, scales, group, bias=_bias(tensors, n))
    weights = WEIGHTS["s8" if codes.dtype == np.int8 else "e4m3"]
    return Projection(weights, codes, *_scales(tensors, scale, n, k), bias=_bias(tensors, n))


def _fp4(
    tensors: Tensors, pairs: Array, problem: Problem, seconds: tuple[str, str], *, are_divisors: bool
) -> Projection:
    """NVFP4's weights and activations each have a second scale, and MXFP4's have none."""
    _require_symmetric(tensors)
    codes, scales = _fields(pairs, 4), tensors.read("weight_scale", _E4M3, "uint8")
    (n, k), weights, global_scale = codes.shape, WEIGHTS["mxfp4"], None
    (second, of_inputs), power, input_scale = seconds, -1 if are_divisors else 1, None
    if second in tensors or scales.dtype != U8.storage or scales.shape == (n, ceil_div(k, 16)):
        weights, scales = WEIGHTS["nvfp4"], scales.view(E4M3.storage)
        with np.errstate(divide="ignore"):
            global_scale = _of_columns(tensors, second, n) ** power
            if problem.scales == "nv":
                input_scale = float(_input_scale(tensors, of_inputs) ** power)
    group = weights.group_size or 0
    require_shape("weight_scale", scales, (n, ceil_div(k, group)))
    return Projection(
        weights, codes, scales, group, None, global_scale, _bias(tensors, n), input_scale=input_scale
    )


def _input_scale(tensors: Tensors, name: str) -> Array:
    if name not in tensors:
        raise InputError(f"{name} is missing; give the global scale that A is quantised with, or 1 for none")
    values = tensors.read(name, *FLOATS).astype(np.float64)
    if values.size != 1 or not 0 < values.item() < np.inf:
        raise InputError(f"{name} must be one positive number")
    return values.reshape(())


def _require_symmetric(tensors: Tensors) -> None:
    if "weight_zero_point" in tensors and tensors.read("weight_zero_point").astype(np.float64).any():
        raise InputError("weight_zero_point is not zero, and only int4 kernels take zero points")


def _scales(tensors: Tensors, name: str, n: int, k: int) -> tuple[Array, int]:
    """Those of a tensor, of columns, of groups or of blocks, as a row for each column. And the size of a group."""
    scales = tensors.read(name, *FLOATS)
    if scales.shape[1::2] == (1, 1):  # ModelOpt's blocks
        scales = scales[:, 0, :, 0]
    if scales.ndim != 2:
        return _of_columns(tensors, name, n)[:, None], k
    rows, groups = scales.shape
    height = _block(name, n, rows, may_be_cut=True)
    if rows != n and scales.size > 1 and not (min(n, _LEAST_BLOCK) <= height <= _MOST_BLOCK):
        raise InputError(
            f"{name} has the shape {scales.shape}, which is neither columns nor blocks of {n} x {k}"
        )
    return scales[np.arange(n) // height], _block(name, k, groups, may_be_cut=rows < n)


def _of_columns(tensors: Tensors, name: str, n: int) -> Array:
    values = tensors.read(name, *FLOATS)
    if values.size != 1 and values.squeeze().shape != (n,):
        raise InputError(
            f"{name} has the shape {values.shape}; it must have one value, or one for each of {n}"
        )
    return np.broadcast_to(values.reshape(-1).astype(np.float64), (n,))


def _bias(tensors: Tensors, n: int, name: str = "bias") -> Array | None:
    return require_shape(name, tensors.read(name, *FLOATS), (n,)) if name in tensors else None


def _exactly(weights: WeightFormat, spec: TensorSpec, values: Array) -> Array:
    """In the tensor's type, with nothing rounded."""
    if values.dtype == spec.dtype.storage:
        return values
    result = np.empty_like(values, spec.dtype.storage)
    for first in range(0, len(values), COLUMNS_AT_ONCE):
        part = slice(first, first + COLUMNS_AT_ONCE)
        held = as_held(weights, spec, spec.name, values[part]).astype(np.float64)
        with np.errstate(invalid="ignore", over="ignore"):
            result[part] = held.astype(result.dtype)
        if (misfits := result[part].astype(np.float64) != held).any():
            raise InputError(
                f"{spec.name} holds {held[misfits][0]:g}, which is not a value of {spec.dtype.name}"
            )
    return result
