"""What every tensor-core instruction shares: bytes to matrices, and their product."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from mmatune.errors import InputError
from mmatune.verify.emulator import floats
from mmatune.verify.emulator.machine import Warpgroup
from mmatune.verify.emulator.ptx.decoder import Decoder
from mmatune.verify.emulator.ptx.operands import (
    unsigned,
)
from mmatune.verify.emulator.storage.memory import Array
from mmatune.verify.numerics import BlockScales, dot, fma

ELEMENT_BITS = {
    "b1": 1, "s4": 4, "u4": 4, "s8": 8, "u8": 8, "e4m3": 8, "e5m2": 8,
    "f16": 16, "bf16": 16, "tf32": 32, "f32": 32, "s32": 32, "f64": 64, "e2m1": 4, "e2m3": 8, "e3m2": 8,
    "e2m1 in a byte": 8, "ue8m0": 8, "ue4m3": 8,
}  # fmt: skip
# The types that leave bits of their byte unused: each one's format, its lowest bit and its mask.
_IN_A_BYTE = {"e2m1 in a byte": ("e2m1", 2, 0xF), "e2m3": ("e2m3", 0, 0x3F), "e3m2": ("e3m2", 0, 0x3F)}
_SUMS_TO_A_CALL = 2**13  # few enough for their terms to stay in cache


@dataclass(frozen=True)
class Matrix:
    """Values as float64, with a mask of those that are junk. Leading axes hold separate matrices."""

    values: Array
    junk: Array | None

    def rearranged(self, move: Callable[[Array], Array]) -> "Matrix":
        return Matrix(move(self.values), None if self.junk is None else move(self.junk))

    def spoilt_by(self, scales: "Matrix") -> "Matrix":
        if scales.junk is None:
            return self
        junk = scales.junk.repeat(self.values.shape[-1] // scales.junk.shape[-1], axis=-1)
        return Matrix(self.values, junk if self.junk is None else junk | self.junk)


@dataclass(frozen=True)
class Scales:
    """For each row of A and each column of B, a scale for each block of K."""

    a: Matrix
    b: Matrix
    dtype: str


def in_bytes(dtype: str) -> str:
    """How the kinds that mix 8, 6 and 4 bits hold a type."""
    return "e2m1 in a byte" if dtype == "e2m1" else dtype


def elements(data: Array, junk: Array | None, dtype: str) -> Matrix:
    """Split the last axis, of bytes, into elements."""
    bits = ELEMENT_BITS[dtype]
    if dtype in _IN_A_BYTE:
        dtype, low, mask = _IN_A_BYTE[dtype]
        data, junk = data >> low & mask, None if junk is None else junk >> low & mask

    def split(raw: Array) -> Array:
        if bits >= 8:
            return np.ascontiguousarray(raw).view(unsigned(bits))
        fields = np.stack([raw >> shift & 2**bits - 1 for shift in range(0, 8, bits)], axis=-1)
        return fields.reshape(*raw.shape[:-1], -1)

    if bits >= 8 or dtype == "e2m1":
        values = floats.decode(split(data), dtype)
    else:
        values = ((split(data).view(np.int8) ^ 8) - 8 if dtype == "s4" else split(data)).astype(np.float64)
    return Matrix(values, None if junk is None else split(junk) != 0)


@dataclass(frozen=True)
class Product:
    """The arithmetic of one instruction."""

    arch: str
    family: str
    depth: int
    a: str
    b: str
    acc: str
    saturate: bool = False
    mode: str = "rn"
    logic: str | None = None

    @classmethod
    def decoded(cls, d: Decoder, family: str, depth: int, a: str, b: str, acc: str) -> "Product":
        """It takes the modifiers that bear on it."""
        d.program.uses_tensor_cores = True
        saturate = acc == "s32" and d.flag("satfinite")
        mode = (a == "f64" and d.option("rn", "rz", "rm", "rp")) or "rn"
        on_bits = (a, b, acc) == ("b1", "b1", "s32")
        logic = d.choice("and", "xor") if on_bits and d.choice("popc") else None
        product = cls(d.program.arch, family, depth, a, b, acc, saturate, mode, logic)
        try:
            product._values(np.zeros((1, depth)), np.zeros((1, depth)), np.zeros(1))
        except InputError as error:
            raise d.error(str(error)) from None
        return product

    def _values(self, a: Array, b: Array, c: Array, scales: BlockScales | None = None) -> Array:
        if self.logic:
            return np.asarray(c + (a * b if self.logic == "and" else a != b).sum(axis=-1))
        if self.mode != "rn":
            for k in range(self.depth):
                terms = a[..., k], b[..., k], c
                c = floats.round_exactly(fma(*terms), lambda x, y, z: x * y + z, self.mode, *terms)
            return c
        return dot(
            a, b, c, arch=self.arch, family=self.family, dtype=self.a, b_dtype=self.b, acc=self.acc,
            depth=self.depth, satfinite=self.saturate, scales=scales,
        )  # fmt: skip

    def _sums(self, a: Array, b: Array, c: Array, scales: Scales | None) -> Array:
        def part(of_a: Callable[[Array], Array], of_b: Callable[[Array], Array], old: Array) -> Array:
            if scales is None:
                return self._values(of_a(a), of_b(b), old)
            x, y = of_a(scales.a.values), of_b(scales.b.values)
            return self._values(
                of_a(a), of_b(b), old, BlockScales(x, y, scales.dtype, self.depth // x.shape[-1])
            )

        if c.ndim == 3:  # numpy is quickest along the last axis, and N is short
            old = c.transpose(1, 2, 0).copy()
            return part(lambda x: x.swapaxes(0, 1)[:, None], lambda y: y.swapaxes(0, 1)[None], old).transpose(
                2, 0, 1
            )
        height = max(_SUMS_TO_A_CALL // len(b), 1)
        bands = (slice(first, first + height) for first in range(0, len(a), height))
        return np.concatenate([part(itemgetter((rows, None)), itemgetter(None), c[rows]) for rows in bands])

    def __call__(
        self, warpgroup: Warpgroup, a: Matrix, b: Matrix, c: Matrix, scales: Scales | None = None
    ) -> Matrix:
        """A is (M, K), B is (N, K) and C is (M, N). All three may have a first axis of separate products."""
        values = self._sums(a.values, b.values, c.values, scales)
        if scales:
            a, b = a.spoilt_by(scales.a), b.spoilt_by(scales.b)
        warpgroup.device.products += values.size * self.depth // (8 if self.logic else 1)
        warpgroup.device.effort += 60
        warpgroup.device.changes += 1
        if a.junk is None and b.junk is None:
            return Matrix(values, c.junk)
        # Junk may be NaN, so a zero does not cancel it unless the type is an integer.
        a_junk, b_junk = (np.zeros(m.values.shape) if m.junk is None else m.junk * 1.0 for m in (a, b))
        a_counts, b_counts = (
            ((m.values != 0) | (self.acc != "s32" or self.logic == "xor")) + junk
            for m, junk in ((a, a_junk), (b, b_junk))
        )
        spoilt = a_junk @ b_counts.swapaxes(-1, -2) + a_counts @ b_junk.swapaxes(-1, -2) > 0
        return Matrix(values, spoilt if c.junk is None else spoilt | c.junk)
