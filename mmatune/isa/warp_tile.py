"""How an operand of mma or wmma lies in shared memory, so that a warp reads it without bank conflicts.

For mma, a tile is a run of slabs, each `width` bytes of the contiguous dimension by the whole of the
other, and the number of each 128-byte line flips that of the `unit` within it. In a K-major bf16 tile
under a 128-byte swizzle, row 3 at k = 8 is at 3 * 128 + (16 ^ 3 * 16). wmma takes only an address and a
stride, so its rows are padded to an odd number of units. Padded rows of under 128 bytes still conflict as they
are written, and with no swizzle, fragments that ldmatrix cannot load have two-way conflicts.
"""

from dataclasses import dataclass
from functools import cached_property
from math import gcd

from mmatune.arithmetic import ceil_div, round_up

BANK_LINE = 128  # bytes that cover every bank once
MATRIX_ROW = 16  # bytes of one row of an ldmatrix


@dataclass(frozen=True)
class WarpTile:
    """`rows` (of M for A, of N for B) by `depth` (of K) elements."""

    rows: int
    depth: int
    bits: int
    k_major: bool
    swizzle: int
    padded: bool

    @property
    def by_ldmatrix(self) -> bool:
        """ldmatrix moves 32-bit words, and transposes only 16-bit elements."""
        return self.bits <= 32 if self.k_major else self.bits == 16

    @property
    def unit(self) -> int:
        """The bytes that one pass through the banks takes from each row: of 8 rows, or else of 4."""
        return MATRIX_ROW if self.by_ldmatrix else 2 * MATRIX_ROW

    @property
    def strided(self) -> int:
        """The extent that is not contiguous."""
        return self.rows if self.k_major else self.depth

    @property
    def row_bytes(self) -> int:
        return (self.depth if self.k_major else self.rows) * self.bits // 8

    @cached_property
    def width(self) -> int:
        return gcd(self.row_bytes, BANK_LINE if self.padded else self.swizzle or MATRIX_ROW)

    @property
    def slabs(self) -> int:
        return self.row_bytes // self.width

    @property
    def pitch(self) -> int:
        """From one stored row to the next."""
        return (ceil_div(self.row_bytes, self.unit) | 1) * self.unit if self.padded else self.width

    @property
    def slab_pitch(self) -> int:
        return self.width if self.padded else self.strided * self.width

    @property
    def flips(self) -> int:
        """The units across a slab that the swizzle permutes."""
        return 1 if self.padded else max(self.width // self.unit, 1)

    @property
    def period(self) -> int:
        """The stored rows after which the swizzle repeats."""
        return BANK_LINE // self.unit

    @cached_property
    def nbytes(self) -> int:
        return round_up(self.strided * (self.pitch if self.padded else self.row_bytes), BANK_LINE)

    def flip(self, outer: int) -> int:
        """What the swizzle XORs into the offsets of a stored row."""
        return outer * self.width // BANK_LINE % self.flips * self.unit
