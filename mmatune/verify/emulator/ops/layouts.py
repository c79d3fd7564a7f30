"""Where elements lie in shared memory and in registers, derived from the PTX ISA."""

from functools import cache, lru_cache

import numpy as np

from mmatune.verify.emulator.lanes import WARP
from mmatune.verify.emulator.storage.memory import Array

CHUNK = 16  # bytes; swizzles and descriptors move whole chunks
_DESCRIPTOR_SWIZZLES = (CHUNK, 128, 64, 32)
_DESCRIPTOR_FIELDS = 0xC00E_3FFF_3FFF_3FFF


def swizzle(addresses: Array, width: int, base_offset: int = 0) -> Array:
    """CuTe's Swizzle<log2(width / 16), 4, 3>: the number of the 128-byte row flips that of the chunk."""
    return np.asarray(addresses ^ ((addresses >> 7) - base_offset & max(width // CHUNK - 1, 0)) << 4)


def reserved_bits(descriptor: int) -> int:
    return descriptor & ~_DESCRIPTOR_FIELDS


@lru_cache(maxsize=1024)
def descriptor_chunks(descriptor: int, rows: int, mn_major: bool) -> Array:
    """The address of each chunk of a wgmma operand that has `rows` in M or N and 32 bytes in K.

    K-major gives (rows, 2). MN-major, for 16-bit types, gives (16, rows / 8). These are the ISA's
    canonical layouts with a chunk as the unit; w is the swizzle's width in chunks:

        K-major   none ((8, m), 2):((1, SBO), LBO)       swizzled ((8, m), 2):((w, SBO), 1)
        MN-major  none (m, (8, 2)):(SBO, (1, LBO))       swizzled ((w, m), (8, 2)):((1, LBO), (w, SBO))
    """
    start, leading, stride = (descriptor >> shift & 0x3FFF for shift in (0, 16, 32))
    width = _DESCRIPTOR_SWIZZLES[descriptor >> 62]
    w = width // CHUNK
    if mn_major:
        k, mn = np.ogrid[:16, : rows // 8]
        along_mn, along_k = (stride, leading) if w == 1 else (leading, stride)
        chunks = mn % w + mn // w * along_mn + k % 8 * w + k // 8 * along_k
    else:
        mn, k = np.ogrid[:rows, :2]
        chunks = mn % 8 * w + mn // 8 * stride + k * (leading if w == 1 else 1)
    return swizzle((start + chunks) * CHUNK, width, descriptor >> 49 & 7)


@cache
def fragment(rows: int, columns: int, run: int) -> Array:
    """For each lane of a warp and each element that it holds, the index into a row-major matrix.

    Every fragment of mma and wgmma is made of tiles of 8 rows, taken down and then across. In a
    tile, lane l has `run` neighbours in row l / 4, from column (l % 4) * run. So for the A of
    m16n8k16, fragment(16, 16, 2) gives lane 5 the columns 2, 3 of rows 1 and 9, then 10, 11 of both.
    B is held as its transpose, and accumulators have a run of 2.
    """
    lane, across, down, element = np.ogrid[:WARP, : columns // (4 * run), : rows // 8, :run]
    index = (8 * down + lane // 4) * columns + (4 * across + lane % 4) * run + element
    return np.asarray(index.reshape(WARP, -1))


@cache
def quad_pair_fragment(kind: str) -> Array:
    """The same for f16 m8n8k4, in which a warp does four products. The index is into all four matrices.

    `kind` is "k" or "mn", for an operand whose elements run that way, or the accumulator's type.
    """
    lane, i = np.ogrid[:WARP, : 4 if kind in ("k", "mn") else 8]
    row, column = {
        "k": (lane % 4, i),
        "mn": (i, lane % 4),
        "f16": (lane % 4, i),
        "f32": ((lane & 1) + (i & 2), (i & 5) + (lane & 2)),
    }[kind]
    return np.asarray((lane // 4 % 4 * 8 + lane // 16 * 4 + row) * i.size + column)
