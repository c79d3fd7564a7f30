"""The tensor cores' arithmetic, bit for bit.

A tensor core walks K in blocks. In each block it aligns the exact products and the accumulator to
the largest exponent among them, cuts each toward zero, adds, and converts once. The PTX ISA leaves
this open; the rules are those that Khattak and Mikaitis (arXiv 2512.07004) and Xie et al.
(MMA-Sim) found by experiment. float64 carries every step exactly.

On Blackwell only wmma and mma.sync on a B200 have been recorded. The rest is those authors' model: see `is_recorded`.
"""

from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mmatune.errors import InputError
from mmatune.isa.types import (
    BF16,
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    S8,
    S32,
    TF32,
    TYPES,
    U8,
    UE8M0,
    DType,
    Floats,
)

__all__ = ["BlockScales", "dot", "fma", "is_known", "is_recorded"]

_NO_EXPONENT = -10_000  # of a zero, which takes no part in the alignment
_MODERATE = 30  # an exponent
_ARCHS = {"sm_80": 80, "sm_86": 80, "sm_87": 80, "sm_89": 89, "sm_90": 90, "sm_90a": 90} | {
    f"sm_{version}{suffix}": version for version in (100, 103, 120, 121) for suffix in ("", "a", "f")
}
_WITH_TENSOR_MEMORY = (100, 103)
_NARROW = {each.name: each for each in (E4M3, E5M2, E2M3, E3M2, E2M1)}  # on Blackwell, any two of these pair
_SCALE_TYPES = {"ue8m0": UE8M0, "ue4m3": E4M3}
_RUN, _RUN_BITS = 16, 35  # 4-bit products that are summed exactly, and the bits that such a sum keeps
_ACCUMULATORS = {
    F16: (F32, F16), BF16: (F32,), TF32: (F32,), **dict.fromkeys(_NARROW.values(), (F32, F16)),
    S8: (S32,), U8: (S32,), F64: (F64,),
}  # fmt: skip
_FOUR_BIT = {"s4": S8, "u4": U8}  # integer sums are exact, so only the signedness matters


@dataclass(frozen=True)
class _Block:
    """How one step adds `length` products to the accumulator."""

    a: DType
    b: DType
    acc: DType
    length: int
    aligned_bits: int  # fraction bits that a term keeps below the largest exponent
    result_bits: int  # fraction bits of an f32 result
    lowest_exponent: int


class BlockScales(NamedTuple):
    """The values of one scale for each `size` of K, on the last axis. They broadcast as their operands do."""

    a: ArrayLike
    b: ArrayLike
    dtype: str
    size: int


def is_known(arch: str) -> bool:
    """Whether `dot` has this architecture's arithmetic."""
    return arch in _ARCHS


def is_recorded(arch: str, family: str) -> bool:
    """Whether results from a card of this architecture stand behind `dot`. If not, compare by tolerance."""
    version = _ARCHS.get(arch, 0)
    return 0 < version <= 90 or (version == 100 and family != "tcgen05")


def dot(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike,
    *,
    arch: str,
    family: str,
    dtype: str,
    acc: str,
    b_dtype: str | None = None,
    depth: int | None = None,
    satfinite: bool = False,
    scales: BlockScales | None = None,
) -> Floats:
    """Compute c + sum(a * b) over the last axis as a chain of tensor-core instructions does.

    `a` and `b` have shape (..., K) and `c` has shape (...). They broadcast, so `a[:, None]` and
    `b[None]` make a matrix product. All hold values of their types as float64. `depth` is the
    instruction's k, by default the family's deepest; a short last instruction is filled with zeros.
    With `scales`, two e2m1 operands take the 4-bit kinds, unless the depth is 32.
    """
    version, a_type, b_type, acc_type = _instruction(arch, family, dtype, b_dtype or dtype, acc)
    x, y, total = (np.asarray(v, np.float64) for v in (a, b, c))
    if x.ndim == 0 or y.ndim == 0 or x.shape[-1] != y.shape[-1]:
        raise InputError(f"a and b must share their last axis, K; their shapes are {x.shape} and {y.shape}")
    shape = np.broadcast_shapes(x.shape[:-1], y.shape[:-1], total.shape)
    total = np.broadcast_to(total, shape or (1,))
    x, y = (_k_first(v, total.ndim) for v in (x, y))

    with np.errstate(invalid="ignore", over="ignore"):
        if scales:
            block = _scaled_block(version, family, (a_type, b_type, acc_type), depth, scales)
            of_x, of_y = (_k_first(_for_each_k(v, scales, len(x)), total.ndim) for v in (scales.a, scales.b))
            total = _scaled_chain(x, y, total, block, of_x, of_y, _SCALE_TYPES[scales.dtype])
        elif acc_type is S32:
            total = _integer_chain(x, y, total, depth or (64 if dtype in _FOUR_BIT else 32), satfinite)
        elif acc_type is F64:
            for p, q in zip(x, y, strict=True):
                total = fma(p, q, total)
        elif a_type.size == 1 and version in (90, *_WITH_TENSOR_MEMORY) and family == "mma":
            total = _widened_fp8_chain(x, y, total, depth or 32, acc_type)
        else:
            if a_type is TF32:
                x, y = _cut(x, TF32, TF32.fraction_bits), _cut(y, TF32, TF32.fraction_bits)
            total = _chain(x, y, total, _block(version, family, a_type, b_type, acc_type, depth))
    return np.array(total).reshape(shape)


@cache
def _instruction(arch: str, family: str, a: str, b: str, acc: str) -> tuple[int, DType, DType, DType]:
    if arch not in _ARCHS:
        raise InputError(f"no arithmetic is known for {arch!r}; it is for {', '.join(_ARCHS)}")
    version, types = _ARCHS[arch], TYPES | _FOUR_BIT | _NARROW
    if a in types and b in types and acc in TYPES:
        a_type, b_type = types[a], types[b]
        narrow = {a, b} <= _NARROW.keys()
        under_8_bits = narrow and not {a, b} <= {"e4m3", "e5m2"}
        paired = a == b or narrow or {a, b} in ({"s8", "u8"}, {"s4", "u4"})
        is_plain = a_type is not F64 and a not in _FOUR_BIT
        in_family = {
            "wmma": a == b and not narrow,
            "mma": version >= (120 if under_8_bits else 89 if narrow else 80),
            "wgmma": version == 90 and is_plain and not under_8_bits,
            "tcgen05": version in _WITH_TENSOR_MEMORY and is_plain and (version == 100 or acc != "s32"),
        }
        if paired and in_family.get(family) and TYPES[acc] in _ACCUMULATORS.get(a_type, ()):
            return version, a_type, b_type, TYPES[acc]
    raise InputError(f"{arch} has no {family} instruction for {a} x {b} into {acc}")


def _block(version: int, family: str, a: DType, b: DType, acc: DType, depth: int | None) -> _Block:
    hopper = version >= 90
    length = (32 if hopper else 16) // a.size
    if a is TF32 and family == "wmma":
        length = 4  # ptxas lowers it to k4 steps
    aligned_bits, result_bits = (13, 13) if a.size == 1 and version < 100 else (24 + hopper, 23)
    lowest = (-20 if acc is F16 else -132) - hopper
    return _Block(a, b, acc, min(length, depth or length), aligned_bits, result_bits, lowest)


def _scaled_block(
    version: int, family: str, types: tuple[DType, DType, DType], depth: int | None, scales: BlockScales
) -> _Block:
    a, b, acc = types
    length = depth or (64 if a is b is E2M1 else 32)
    in_family = (
        version in _WITH_TENSOR_MEMORY if family == "tcgen05" else (family, version // 10) == ("mma", 12)
    )
    formats = [("ue8m0", 32)] + [("ue8m0", 16), ("ue4m3", 16)] * (length > 32)
    has_types = acc is F32 and a.name in _NARROW and (length == 32 or a is b is E2M1)
    if not (in_family and has_types and (scales.dtype, scales.size) in formats):
        raise InputError(
            f"sm_{version} has no {family} instruction for {a.name} x {b.name} into {acc.name} "
            f"with a {scales.dtype} scale for each {scales.size} of its {length}"
        )
    return _Block(a, b, acc, length, _RUN_BITS if length > 32 else 25, 23, -133)


def _for_each_k(values: ArrayLike, scales: BlockScales, k: int) -> Floats:
    """The sign bit of a ue4m3 is not read."""
    repeated = np.repeat(np.abs(np.atleast_1d(np.asarray(values, np.float64))), scales.size, axis=-1)
    if not k <= repeated.shape[-1] < k + scales.size:
        raise InputError(
            f"K is {k}, and scales of the shape {np.shape(values)} are not one for each {scales.size}"
        )
    return repeated[..., :k]


def _k_first(values: Floats, rank: int) -> Floats:
    """Move K to the front, so that a block is a slice and its sum runs over whole rows."""
    padded = values.reshape((1,) * (rank + 1 - values.ndim) + values.shape)
    return np.ascontiguousarray(np.moveaxis(padded, -1, 0))


@cache
def _exponents(dtype: DType) -> NDArray[np.int16]:
    """For each sign and exponent of a float64. Looking them up is several times quicker than `frexp`."""
    values = (np.arange(2**12, dtype=np.uint64) << np.uint64(52)).view(np.float64)
    exponent = np.maximum(np.frexp(values)[1] - 1, dtype.min_exponent)
    return np.where(values == 0, _NO_EXPONENT, exponent).astype(np.int16)


@cache
def _cutting_scales(dtype: DType, bits: int) -> Floats:
    return _power_of_two(bits - np.maximum(_exponents(dtype), dtype.min_exponent))


def _top_bits(values: Floats) -> NDArray[np.int64]:
    return (values.view(np.uint64) >> np.uint64(52)).view(np.int64)


def _exponent(values: Floats, dtype: DType) -> NDArray[np.int16]:
    return _exponents(dtype).take(_top_bits(values))


def _power_of_two(exponent: NDArray[np.integer]) -> Floats:
    return ((exponent.astype(np.int64) + 1023) << 52).view(np.float64)


def _cut(values: Floats, dtype: DType, bits: int) -> Floats:
    scale = _cutting_scales(dtype, bits).take(_top_bits(values))
    return np.asarray(np.trunc(values * scale) / scale)


def _is_moderate(values: Floats, exponents: NDArray[np.int16]) -> bool:
    """Whether float32, which is twice as quick, holds the products of such values exactly."""
    is_tiny = (exponents < -_MODERATE) & (exponents != _NO_EXPONENT)
    return bool(np.abs(values).max(initial=0) < 2.0**_MODERATE and not is_tiny.any())


def _sum_of_cut_products(x: Floats, y: Floats, scale: Floats) -> Floats:
    if x.dtype == np.float64:
        return np.asarray(np.trunc(x * scale * y).sum(axis=0))
    # A larger scale only meets products that are zero. A term is under 2^27, so int32 holds a sum of 16.
    terms = x * np.minimum(scale, 2.0 ** (3 * _MODERATE)).astype(np.float32)
    terms *= y
    runs = (terms[k : k + 16].astype(np.int32) for k in range(0, len(terms), 16))
    return np.asarray(sum(run.sum(axis=0, dtype=np.int32).astype(np.float64) for run in runs))


def _chain(x: Floats, y: Floats, total: Floats, block: _Block) -> Floats:
    # Infinities and NaN need no case of their own: float64 spreads them as the hardware does.
    x_exponent, y_exponent = _exponent(x, block.a), _exponent(y, block.b)
    if _is_moderate(x, x_exponent) and _is_moderate(y, y_exponent):
        x, y = x.astype(np.float32), y.astype(np.float32)
    for start in range(0, len(x), block.length):
        ks = slice(start, start + block.length)
        # A product is not renormalised: its exponent is the sum of its factors'.
        largest = np.maximum((x_exponent[ks] + y_exponent[ks]).max(axis=0), _exponent(total, block.acc))
        scale = _power_of_two(block.aligned_bits - np.maximum(largest, block.lowest_exponent))
        exact = (_sum_of_cut_products(x[ks], y[ks], scale) + np.trunc(total * scale)) / scale
        rounded = F16.round(exact) if block.acc is F16 else _cut(exact, F32, block.result_bits)
        total = rounded.astype(block.acc.storage).astype(np.float64) + 0.0  # overflows, and turns -0 into +0
    return total


def _scaled_chain(
    x: Floats, y: Floats, total: Floats, block: _Block, of_x: Floats, of_y: Floats, dtype: DType
) -> Floats:
    """A scale adds its exponent to its products'. In the 4-bit kinds a run's sum has that exponent alone."""
    x_exponent, y_exponent = _exponent(of_x, dtype), _exponent(of_y, dtype)
    run = _RUN if block.aligned_bits == _RUN_BITS else 1
    if run == 1:
        x_exponent = np.maximum(x_exponent + _exponent(x, block.a), _NO_EXPONENT)
        y_exponent = np.maximum(y_exponent + _exponent(y, block.b), _NO_EXPONENT)
    x, y = x * of_x, y * of_y
    for start in range(0, len(x), block.length):
        ks, end = slice(start, start + block.length, run), min(start + block.length, len(x))
        if run == 1:
            terms = x[ks] * y[ks]
        else:
            runs = (slice(k, k + run) for k in range(start, end, run))
            terms = np.stack([np.einsum("k...,k...->...", x[each], y[each]) for each in runs])
        largest = np.maximum((x_exponent[ks] + y_exponent[ks]).max(axis=0), _exponent(total, F32))
        scale = _power_of_two(block.aligned_bits - np.maximum(largest, block.lowest_exponent))
        exact = (np.trunc(terms * scale).sum(axis=0) + np.trunc(total * scale)) / scale
        total = _cut(exact, F32, block.result_bits).astype(np.float32).astype(np.float64) + 0.0
    return total


def _widened_fp8_chain(x: Floats, y: Floats, total: Floats, depth: int, acc: DType) -> Floats:
    """Hopper and the B200 have no fp8 mma.sync. ptxas makes two f16 instructions of it and adds c afterwards."""
    block = _block(90, "mma", F16, F16, acc, None)
    for start in range(0, len(x), depth):
        ks = np.arange(start, min(start + depth, len(x)))
        partial = np.zeros(total.shape)
        for half in (ks[ks % 4 < 2], ks[ks % 4 >= 2]):
            partial = _chain(x[half], y[half], partial, block)
        total = acc.encode(partial + total).astype(np.float64)
    return total


def _integer_chain(x: Floats, y: Floats, total: Floats, depth: int, satfinite: bool) -> Floats:
    for start in range(0, len(x), depth):
        total = total + np.einsum("k...,k...->...", x[start : start + depth], y[start : start + depth])
        if satfinite:
            total = np.clip(total, -(2**31), 2**31 - 1)
        else:
            total = total - np.floor((total + 2**31) / 2**32) * 2**32
    return total


def fma(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Floats:
    """a * b + c in float64, rounded once, to nearest even.

    The product is split exactly in two and the small parts are added with rounding to odd (Boldo
    and Melquiond, 2008). That fails near the ends of the range, where fractions take over.
    """
    x, y, z = (np.asarray(v, np.float64) for v in (a, b, c))
    shape = np.broadcast(x, y, z).shape
    x, y, z = np.atleast_1d(x, y, z)
    with np.errstate(all="ignore"):
        product = x * y
        (x_high, x_low), (y_high, y_low) = _halves(x), _halves(y)
        product_error = ((x_high * y_high - product) + x_high * y_low + x_low * y_high) + x_low * y_low
        high, low = two_sum(z, product)
        rest, error = two_sum(low, product_error)
        bits, inexact = rest.view(np.int64), error != 0
        odd = (bits - (inexact & (bits ^ error.view(np.int64) < 0))) | inexact
        result = np.where(rest == 0, high, high + odd.view(np.float64))  # a zero keeps its sign
        if np.isfinite(result).all() and not any(_is_extreme(v).any() for v in (x, y, z)):
            return result.reshape(shape)

        x, y, z = np.broadcast_arrays(x, y, z)
        exact_product = (x == 0) | (y == 0) | ~np.isfinite(x) | ~np.isfinite(y)
        result = np.where(exact_product, product + z, np.where(np.isfinite(z), result, z))
        extreme = _is_extreme(x) | _is_extreme(y) | _is_extreme(z)
    for i in map(tuple, np.argwhere(extreme & ~exact_product & np.isfinite(z))):
        exact = Fraction(x[i]) * Fraction(y[i]) + Fraction(z[i])
        result[i] = float(exact) if abs(exact) < 2**1024 - 2**970 else np.inf * (1 if exact > 0 else -1)
    return result.reshape(shape)


def _is_extreme(values: Floats) -> NDArray[np.bool_]:
    return np.asarray(np.abs(np.frexp(values)[1]) > 400)


def _halves(values: Floats) -> tuple[Floats, Floats]:
    spread = values * (2.0**27 + 1)
    high = spread - (spread - values)
    return high, values - high


def two_sum(p: Floats, q: Floats) -> tuple[Floats, Floats]:
    """The rounded sum and what it lost, exactly (Knuth)."""
    total = p + q
    q_part = total - p
    return total, (p - (total - q_part)) + (q - q_part)
