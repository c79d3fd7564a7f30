"""Inputs too large to store, which are computed as they are read."""

import numpy as np

from mmatune.problem import Problem
from mmatune.verify.emulator.storage.memory import Array
from mmatune.verify.operands import (
    pack_nibbles,
    padding_byte,
    random_values,
    to_memory,
)

_PIECE = 16  # bytes, which no aligned access straddles
_POOL_BITS = 16


class ComputedOperand:
    """Each 16 bytes are picked from a pool of random values by a hash of their place.

    No distance between two places makes them alike, so a wrapped offset shows. Padding is random too.
    """

    def __init__(self, problem: Problem, tensor: str, seed: int) -> None:
        self._dtype, rng = problem.tensor(tensor).dtype, np.random.default_rng([seed, *tensor.encode()])
        count = (8 * _PIECE << _POOL_BITS) // self._dtype.bits
        pool = random_values(rng, problem, tensor, count).view(np.uint8)
        self._pool = pack_nibbles(pool) if self._dtype.bits == 4 else pool
        self._shape, leading = problem.tensor(tensor).logical_shape[1:], problem.tensor(tensor).leading
        self._strides = (1, leading) if problem.tensor(tensor).transposed else (leading, 1)
        self._batch_stride = problem.tensor(tensor).stored_shape[0] * leading

    def read(self, offsets: Array, width: int) -> Array:
        """A row of `width` bytes for each byte offset, which must be a multiple of it."""
        mixed = (offsets // _PIECE).astype(np.uint64) * np.uint64(0x9E37_79B9_7F4A_7C15)
        mixed = (mixed ^ mixed >> np.uint64(29)) * np.uint64(0xD1B5_4A32_D192_ED03)
        starts = (mixed >> np.uint64(64 - _POOL_BITS)).astype(np.int64) * _PIECE + offsets % _PIECE
        return np.asarray(self._pool.reshape(-1, width)[starts // width])

    def pick(self, batch: int, rows: Array | None, columns: Array | None) -> Array:
        """Some rows and columns, or with None all of them, of one logical matrix."""
        down, across = (
            np.arange(n) if i is None else i for i, n in zip((rows, columns), self._shape, strict=True)
        )
        places = batch * self._batch_stride + down[:, None] * self._strides[0] + across * self._strides[1]
        raw = self.read(places * self._dtype.bits // 8, self._dtype.size)
        if self._dtype.bits == 4:
            raw = raw >> (places[..., None] % 2 * 4).astype(np.uint8) & 0xF
        return raw.view(self._dtype.storage)[..., 0]


class RepeatedOperand:
    """One that repeats `values`, the same tensor of a small `pattern` problem."""

    def __init__(self, problem: Problem, tensor: str, pattern: Problem, values: Array) -> None:
        self._values, self._shape = values, problem.tensor(tensor).logical_shape[1:]
        self._stored = to_memory(pattern, tensor, values).reshape(
            len(values), -1, pattern.tensor(tensor).row_bytes
        )
        self._rows, self._stride = problem.tensor(tensor).stored_shape[0], problem.tensor(tensor).stride_bytes
        self._used, self._padding = (
            problem.tensor(tensor).row_bytes,
            padding_byte(problem.tensor(tensor).dtype),
        )

    def read(self, offsets: Array, width: int) -> Array:
        line, column = np.divmod(offsets[..., None] + np.arange(width), self._stride)
        places = zip((*np.divmod(line, self._rows), column), self._stored.shape, strict=True)
        stored = self._stored[tuple(place % period for place, period in places)]
        return np.where(column < self._used, stored, np.uint8(self._padding))

    def pick(self, batch: int, rows: Array | None, columns: Array | None) -> Array:
        matrix = self._values[batch % len(self._values)]
        chosen = zip((rows, columns), self._shape, matrix.shape, strict=True)
        return np.asarray(matrix[np.ix_(*((np.arange(n) if i is None else i) % p for i, n, p in chosen))])
