"""Bank conflicts in shared memory, which has 32 banks of 4 bytes."""

import numpy as np

from mmatune.verify.emulator.lanes import WARP
from mmatune.verify.emulator.storage.memory import Array

_LINE, _WORD = 128, 4


def lane_phases(lanes: Array, width: int) -> Array:
    """Which lanes are served together: a warp for up to 4 bytes each, half of one for 8, a quarter for 16."""
    return lanes // min(_LINE // width, WARP)


def extra_passes(phases: Array, offsets: Array, width: int) -> int:
    """A phase takes as many passes as one bank has distinct words to give. This counts all but the first."""
    unit = max(width, _WORD)
    banks, places = _LINE // unit, int(offsets.max()) // unit + 1
    phase, place = np.divmod(np.unique(phases * places + offsets // unit), places)
    words = np.bincount(phase * banks + place % banks, minlength=(phase[-1] + 1) * banks)
    return int(np.maximum(words.reshape(-1, banks).max(axis=1) - 1, 0).sum())
