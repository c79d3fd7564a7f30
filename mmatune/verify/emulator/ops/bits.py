"""Logic, shifts and bit fields. These follow junk bit by bit, since packing and masking discard it."""

import numpy as np

from mmatune.verify.emulator.lanes import WIDTH
from mmatune.verify.emulator.ops.integer import INTEGERS
from mmatune.verify.emulator.ptx.decoder import Decoder, computes
from mmatune.verify.emulator.ptx.operands import JunkRule, elementwise, moves_bits, unsigned
from mmatune.verify.emulator.ptx.program import Step
from mmatune.verify.emulator.ptx.syntax import TYPE_BITS
from mmatune.verify.emulator.storage.memory import Array

BITS = ("b16", "b32", "b64")

# A bit of the result is sound if a sound bit of either operand settles it.
_LOGIC: dict[str, tuple[np.ufunc, JunkRule]] = {
    "and": (np.bitwise_and, lambda v, j: (j[0] | j[1]) & (v[0] | j[0]) & (v[1] | j[1])),
    "or": (np.bitwise_or, lambda v, j: (j[0] | j[1]) & (~v[0] | j[0]) & (~v[1] | j[1])),
    "xor": (np.bitwise_xor, lambda v, j: j[0] | j[1]),
    "not": (np.invert, lambda v, j: j[0]),
}

# The selectors that each mode of prmt stands for, by the low two bits of c.
_PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543), "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333), "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210), "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}  # fmt: skip


def _amount(count: Array, like: Array) -> Array:
    """A shift count. numpy, like PTX, shifts everything out once the count reaches the width."""
    return np.asarray(np.minimum(count, 64).astype(like.dtype))


def _low_mask(count: Array, like: Array) -> Array:
    return np.asarray(~(~np.zeros_like(like) << _amount(count, like)))


def _bit_length(values: Array) -> Array:
    for shift in (1, 2, 4, 8, 16, 32):
        values = values | values >> shift
    return np.asarray(np.bitwise_count(values).astype(np.uint32))


@computes(*_LOGIC)
def logic(d: Decoder) -> Step:
    dtype, (compute, rule) = d.choice("pred", *BITS), _LOGIC[d.name]
    return elementwise(d.destination(dtype), d.sources(*[dtype] * compute.nin), compute, rule)


@computes("cnot")
def logical_not(d: Decoder) -> Step:
    dtype = d.choice(*BITS)
    return elementwise(d.destination(dtype), d.sources(dtype), lambda a: (a == 0).astype(a.dtype))


@computes("lop3")
def three_way_logic(d: Decoder) -> Step:
    dtype = d.choice("b32")
    destination, sources = d.destination(dtype), d.sources(dtype, dtype, dtype)
    table = d.immediate(range(256))

    def possible(values: list[Array], junks: list[Array], outcome: int) -> Array:
        result = np.zeros(WIDTH, np.uint32)
        for row in (row for row in range(8) if table >> row & 1 == outcome):
            a, b, c = (
                (v if row & bit else ~v) | j for v, j, bit in zip(values, junks, (4, 2, 1), strict=True)
            )
            result |= a & b & c
        return result

    return elementwise(
        destination,
        sources,
        lambda *values: possible(list(values), [np.zeros(WIDTH, np.uint32)] * 3, 1),
        lambda values, junks: possible(values, junks, 0) & possible(values, junks, 1),
    )


@computes("shl", "shr")
def shift(d: Decoder) -> Step:
    dtype = d.choice(*BITS) if d.name == "shl" else d.choice(*BITS, *INTEGERS)
    direction = np.left_shift if d.name == "shl" else np.right_shift

    def compute(a: Array, count: Array) -> Array:
        return np.asarray(direction(a, count if a.dtype == count.dtype else _amount(count, a)))

    return elementwise(d.destination(dtype), d.sources(dtype, "u32"), compute, moves_bits(compute, 1))


@computes("shf")
def funnel_shift(d: Decoder) -> Step:
    left, clamp, dtype = d.choice("l", "r") == "l", d.choice("clamp", "wrap") == "clamp", d.choice("b32")

    def compute(a: Array, b: Array, c: Array) -> Array:
        count = np.minimum(c, 32) if clamp else c & 31
        return np.asarray(b << count | a >> (32 - count) if left else b << (32 - count) | a >> count)

    return elementwise(d.destination(dtype), d.sources(dtype, dtype, dtype), compute, moves_bits(compute, 2))


def _extract(a: Array, start: Array, length: Array) -> Array:
    width = a.itemsize * 8
    field = a >> _amount(start & 0xFF, a)
    spare = _amount(width - np.minimum(length & 0xFF, width), a)
    return np.asarray(field << spare >> spare)


@computes("bfe")
def extract_field(d: Decoder) -> Step:
    dtype = d.choice("u32", "u64", "s32", "s64")
    return elementwise(
        d.destination(dtype), d.sources(dtype, "u32", "u32"), _extract, moves_bits(_extract, 1)
    )


@computes("bfi")
def insert_field(d: Decoder) -> Step:
    dtype = d.choice("b32", "b64")

    def compute(a: Array, b: Array, start: Array, length: Array) -> Array:
        position = _amount(start & 0xFF, a)
        mask = _low_mask(length & 0xFF, a) << position
        return np.asarray(b & ~mask | a << position & mask)

    destination, sources = d.destination(dtype), d.sources(dtype, dtype, "u32", "u32")
    return elementwise(destination, sources, compute, moves_bits(compute, 2))


@computes("szext")
def extend(d: Decoder) -> Step:
    clamp, dtype = d.choice("clamp", "wrap") == "clamp", d.choice("u32", "s32")

    def compute(a: Array, b: Array) -> Array:
        return _extract(a, np.zeros_like(b), np.minimum(b, 32) if clamp else b & 31)

    return elementwise(d.destination(dtype), d.sources(dtype, "u32"), compute, moves_bits(compute, 1))


@computes("bmsk")
def bit_mask(d: Decoder) -> Step:
    clamp, dtype = d.choice("clamp", "wrap") == "clamp", d.choice("b32")

    def compute(start: Array, length: Array) -> Array:
        start, length = (start, length) if clamp else (start & 31, length & 31)
        return np.asarray(_low_mask(length, start) << start)

    return elementwise(d.destination(dtype), d.sources(dtype, dtype), compute)


@computes("popc", "clz")
def count_bits(d: Decoder) -> Step:
    dtype = d.choice("b32", "b64")
    destination, sources = d.destination("u32"), d.sources(dtype)
    if d.name == "popc":
        return elementwise(destination, sources, lambda a: np.bitwise_count(a).astype(np.uint32))
    return elementwise(destination, sources, lambda a: TYPE_BITS[dtype] - _bit_length(a))


@computes("bfind")
def find_top_bit(d: Decoder) -> Step:
    as_shift, dtype = d.flag("shiftamt"), d.choice("u32", "u64", "s32", "s64")

    def compute(a: Array) -> Array:
        length = _bit_length(np.where(a < 0, ~a, a).view(unsigned(TYPE_BITS[dtype])))
        return np.where(as_shift & (length > 0), TYPE_BITS[dtype] - length, length - 1)

    return elementwise(d.destination("u32"), d.sources(dtype), compute)


@computes("brev")
def reverse_bits(d: Decoder) -> Step:
    dtype = d.choice("b32", "b64")

    def compute(a: Array) -> Array:
        return np.packbits(np.unpackbits(a.byteswap().view(np.uint8)), bitorder="little").view(a.dtype)

    return elementwise(d.destination(dtype), d.sources(dtype), compute, moves_bits(compute, 1))


@computes("prmt")
def permute(d: Decoder) -> Step:
    dtype, mode = d.choice("b32"), d.option(*_PERMUTATIONS)

    def compute(a: Array, b: Array, c: Array) -> Array:
        selectors = np.array(_PERMUTATIONS[mode])[c & 3] if mode else c
        nibbles = selectors[:, None] >> np.arange(0, 16, 4)
        picked = np.take_along_axis(np.stack([a, b], axis=1).view(np.int8), nibbles & 7, axis=1)
        return np.where(nibbles & 8, picked >> 7, picked).view(np.uint32)[:, 0]

    return elementwise(d.destination(dtype), d.sources(dtype, dtype, dtype), compute, moves_bits(compute, 2))
