"""Integer arithmetic."""

from collections.abc import Callable

import numpy as np

from mmatune.verify.emulator.lanes import Lanes
from mmatune.verify.emulator.machine import Warpgroup
from mmatune.verify.emulator.ptx.decoder import Decoder, computes
from mmatune.verify.emulator.ptx.operands import (
    Destination,
    Source,
    all_junk,
    elementwise,
    numpy_type,
    spoiled,
    unsigned,
)
from mmatune.verify.emulator.ptx.program import Step
from mmatune.verify.emulator.ptx.syntax import TYPE_BITS
from mmatune.verify.emulator.storage.memory import Array

INTEGERS = ("u16", "u32", "u64", "s16", "s32", "s64")
_PACKED = {"u16x2": np.uint16, "s16x2": np.int16}


def _remainder(a: Array, b: Array) -> Array:
    divisor = np.where(b == -1, 1, b) if a.dtype.kind == "i" else b
    return np.where(b == 0, a, np.fmod(a, divisor))


def _quotient(a: Array, b: Array) -> Array:
    """Toward zero. Dividing by zero gives all ones, as on the card."""
    return np.where(b == 0, ~np.zeros_like(a), (a - _remainder(a, b)) // b)


_BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.add, "sub": np.subtract, "min": np.minimum, "max": np.maximum,
    "div": _quotient, "rem": _remainder,
}  # fmt: skip


def _saturate(values: Array) -> Array:
    return np.asarray(np.clip(values, -(2**31), 2**31 - 1).astype(np.int32))


@computes(*_BINARY, types=(*INTEGERS, *_PACKED))
def binary(d: Decoder) -> Step:
    dtype, base = d.choice(*INTEGERS, *_PACKED), _BINARY[d.name]
    if d.name in ("add", "sub") and d.flag("cc"):
        return _with_carry(d, dtype, carry_in=False, carry_out=True)
    saturate = d.name in ("add", "sub") and dtype == "s32" and d.flag("sat")
    relu = d.name in ("min", "max") and d.flag("relu")

    def general(a: Array, b: Array) -> Array:
        if saturate:
            return _saturate(base(a.astype(np.int64), b))
        lane_type = _PACKED.get(dtype, a.dtype)
        result = base(a.view(lane_type), b.view(lane_type))
        return np.asarray(np.maximum(result, 0) if relu else result).view(a.dtype)

    compute = general if saturate or relu or dtype in _PACKED else base
    return elementwise(d.destination(dtype), d.sources(dtype, dtype), compute)


@computes("abs", "neg", types=("s16", "s32", "s64"))
def unary(d: Decoder) -> Step:
    dtype = d.choice(*INTEGERS)
    return elementwise(d.destination(dtype), d.sources(dtype), np.abs if d.name == "abs" else np.negative)


def _product(dtype: str, mode: str) -> Callable[[Array, Array], Array]:
    bits = TYPE_BITS[dtype]
    if mode == "lo":
        return np.multiply
    if bits == 64:
        return lambda a, b: (a.astype(object) * b.astype(object) >> 64).astype(a.dtype)
    wide = numpy_type(f"{dtype[0]}{2 * bits}")
    if mode == "wide":
        return lambda a, b: np.multiply(a, b, dtype=wide)
    return lambda a, b: (np.multiply(a, b, dtype=wide) >> bits).astype(a.dtype)


@computes("mul", "mad", types=INTEGERS)
def multiply(d: Decoder) -> Step:
    dtype = d.choice(*INTEGERS)
    mode = d.choice("lo", "hi") if dtype[1:] == "64" else d.choice("lo", "hi", "wide")
    result = f"{dtype[0]}{2 * TYPE_BITS[dtype]}" if mode == "wide" else dtype
    product = _product(dtype, mode)
    if d.name == "mul":
        return elementwise(d.destination(result), d.sources(dtype, dtype), product)
    if mode != "wide" and d.flag("cc"):
        return _with_carry(d, dtype, carry_in=False, carry_out=True, product=product)
    destination, sources = d.destination(result), d.sources(dtype, dtype, result)
    if (dtype, mode) == ("s32", "hi") and d.flag("sat"):
        return elementwise(
            destination, sources, lambda a, b, c: _saturate(product(a, b) + c.astype(np.int64))
        )
    return elementwise(destination, sources, lambda a, b, c: product(a, b) + c)


@computes("mul24", "mad24")
def multiply24(d: Decoder) -> Step:
    dtype, shift = d.choice("u32", "s32"), 16 if d.choice("lo", "hi") == "hi" else 0

    def compute(a: Array, b: Array, c: Array | int = 0) -> Array:
        product = np.multiply(a << 8 >> 8, b << 8 >> 8, dtype=np.int64)
        return np.asarray((product >> shift).astype(a.dtype) + c)

    return elementwise(d.destination(dtype), d.sources(*[dtype] * (2 if d.name == "mul24" else 3)), compute)


@computes("sad")
def sum_of_difference(d: Decoder) -> Step:
    dtype = d.choice(*INTEGERS)
    destination, sources = d.destination(dtype), d.sources(dtype, dtype, dtype)
    return elementwise(destination, sources, lambda a, b, c: c + np.where(a < b, b - a, a - b))


@computes("dp4a", "dp2a")
def dot_product(d: Decoder) -> Step:
    count = int(d.name[2])
    first = 2 if count == 2 and d.choice("lo", "hi") == "hi" else 0
    a_kind, b_kind = (d.choice("u32", "s32")[0].replace("s", "i") for _ in "ab")

    def compute(a: Array, b: Array, c: Array) -> Array:
        left = a.view(f"{a_kind}{4 // count}").reshape(-1, count).astype(np.int64)
        right = b.view(f"{b_kind}1").reshape(-1, 4)[:, first : first + count]
        return np.asarray(c + (left * right).sum(axis=1).astype(np.uint32))

    return elementwise(d.destination("b32"), d.sources("b32", "b32", "b32"), compute)


@computes("addc", "subc", "madc")
def carrying(d: Decoder) -> Step:
    dtype = d.choice("u32", "s32", "u64", "s64")
    product = _product(dtype, d.choice("lo", "hi")) if d.name == "madc" else None
    return _with_carry(d, dtype, carry_in=True, carry_out=d.flag("cc"), product=product)


def _with_carry(
    d: Decoder, dtype: str, *, carry_in: bool, carry_out: bool, product: Callable[..., Array] | None = None
) -> Step:
    destination, sources = d.destination(dtype), d.sources(*[dtype] * (3 if product else 2))
    bits, subtract, flag = unsigned(TYPE_BITS[dtype]), d.name.startswith("sub"), unsigned(1)
    slot = d.storage.preset("carry", "the carry flag", 1, lambda warpgroup: 0)
    old, new = Source(slot, "the carry flag", flag, flag), Destination(slot, flag)

    def step(warpgroup: Warpgroup, lanes: Lanes) -> None:
        *factors, b = (source.value(warpgroup) for source in sources)
        a, b = (product(*factors) if product else factors[0]).view(bits), b.view(bits)
        carry = old.value(warpgroup) & carry_in
        result = a - b - carry if subtract else a + b + carry
        out = (a < b) | ((a == b) & carry) if subtract else (result < a) | ((result == a) & carry)
        junk = spoiled(
            [source.junk(warpgroup) for source in ([*sources, old] if carry_in else sources)], flag
        )
        destination.write(warpgroup, lanes, result, all_junk(junk, bits))
        if carry_out:
            new.write(warpgroup, lanes, out, junk)

    return step
