"""Scratch memory on the card that belongs to one contender."""

import numpy as np

from mmatune.runtime import driver

_GUARD_BYTES = 4096
_GUARD_FILL = 0xFF  # a NaN, so that a stray read shows in the output too


class Workspace:
    """Zeroed here and never again: a reset between launches is work that the kernel must be timed for."""

    def __init__(self, nbytes: int, stream: driver.Stream) -> None:
        self.nbytes = nbytes
        self._stream = stream
        self._allocation = driver.allocate(nbytes + 2 * _GUARD_BYTES)
        self.address = self._allocation + _GUARD_BYTES
        stream.fill(self._allocation, _GUARD_FILL, nbytes + 2 * _GUARD_BYTES)
        stream.fill(self.address, 0, nbytes)

    def guard_damage(self) -> str | None:
        band = np.empty(_GUARD_BYTES, np.uint8)
        for side, start in ("before", self._allocation), ("after", self.address + self.nbytes):
            self._stream.download(band, start)
            if changed := np.count_nonzero(band != _GUARD_FILL):
                return f"{changed} bytes {side} the workspace were overwritten"
        return None

    def free(self) -> None:
        self._stream.wait()
        driver.free(self._allocation)
