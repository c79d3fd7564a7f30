"""Sets of threads. The emulator steps a warpgroup at a time, so a lane is a number below 128."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from mmatune.verify.emulator.storage.memory import Array

WARP = 32
WIDTH = 128
WARP_BITS = tuple((2**WARP - 1) << first for first in range(0, WIDTH, WARP))
LANE = np.arange(WIDTH)


class Lanes:
    """One set in three forms: an integer with a bit a lane, a boolean mask, and the lanes' numbers."""

    __slots__ = ("bits", "index", "mask")

    def __init__(self, bits: int) -> None:
        packed = np.frombuffer(bits.to_bytes(WIDTH // 8, "little"), np.uint8)
        self.bits = bits
        self.mask: Array = np.unpackbits(packed, bitorder="little").view(np.bool_)
        self.index: Array = np.flatnonzero(self.mask)

    def warps(self) -> list[int]:
        """The set's part in each warp that it touches."""
        return [self.bits & warp for warp in WARP_BITS if self.bits & warp]

    def by_value(self, values: Array) -> Iterator[tuple[int, "Lanes"]]:
        """Split the set by `values`, which has one entry for each member."""
        if (values == values[0]).all():
            yield int(values[0]), self
            return
        for value in np.unique(values):
            yield int(value), lanes_of(sum(1 << lane for lane in self.index[values == value].tolist()))


@lru_cache(maxsize=4096)
def lanes_of(bits: int) -> Lanes:
    return Lanes(bits)


def bits_of(mask: Array) -> int:
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


def lowest(bits: int) -> int:
    return (bits & -bits).bit_length() - 1
