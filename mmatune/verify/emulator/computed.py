"""An input too large to store. Each 16 bytes are picked from a pool of random values by a hash of their place."""

import numpy as np

from mmatune.isa.types import TYPES
from mmatune.problem import Problem
from mmatune.verify.compare import draw
from mmatune.verify.emulator.memory import Array

_PIECE = 16  # bytes, which no aligned access straddles
_POOL_BITS = 16


class ComputedMatrix:
    """A (MxK) or B (KxN). No distance between two places makes them alike, so a wrapped offset shows."""

    def __init__(self, problem: Problem, tensor: str, seed: int) -> None:
        dtype, rng = TYPES[problem.dtype(tensor)], np.random.default_rng([seed, ord(tensor)])
        self._pool = draw(rng, ((_PIECE << _POOL_BITS) // dtype.size,), dtype, "normal")
        self._shape = (problem.m, problem.k) if tensor == "a" else (problem.k, problem.n)
        layout = problem.a_layout if tensor == "a" else problem.b_layout
        self._strides = (self._shape[1], 1) if layout == "row" else (1, self._shape[0])

    def read(self, offsets: Array, width: int) -> Array:
        """A row of `width` bytes for each byte offset, which must be a multiple of it."""
        mixed = (offsets // _PIECE).astype(np.uint64) * np.uint64(0x9E37_79B9_7F4A_7C15)
        mixed = (mixed ^ mixed >> np.uint64(29)) * np.uint64(0xD1B5_4A32_D192_ED03)
        starts = (mixed >> np.uint64(64 - _POOL_BITS)).astype(np.int64) * _PIECE + offsets % _PIECE
        return np.asarray(self._pool.view(np.uint8).reshape(-1, width)[starts // width])

    def take(self, indices: Array, axis: int) -> Array:
        """Some rows or columns, as `numpy.take` gives them."""
        rows, columns = (indices if i == axis else np.arange(n) for i, n in enumerate(self._shape))
        size = self._pool.itemsize
        offsets = (rows[:, None] * self._strides[0] + columns * self._strides[1]) * size
        return self.read(offsets, size).view(self._pool.dtype)[..., 0]
