"""A warpgroup's private state, kept apart from the warpgroup so that it can be run on or dropped."""

import copy
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np

from mmatune.verify.emulator.machine import Warpgroup
from mmatune.verify.emulator.ptx.operands import all_junk
from mmatune.verify.emulator.storage.memory import Array
from mmatune.verify.emulator.storage.regions import LocalMemory


@dataclass
class State:
    """`places` has lanes, as bits, by their pc. The last two fields fill up, by pc, as the next try is run."""

    values: list[Array]
    junk: list[Array | None]
    local: LocalMemory
    time: int
    places: dict[int, int]
    compared: dict[int, tuple[Array, Array]] = field(default_factory=dict)  # the sides, in one lane
    operands: dict[int, bytes] = field(default_factory=dict)  # where results cannot be extrapolated

    @classmethod
    def of(cls, warpgroup: Warpgroup, places: dict[int, int]) -> "State":
        local = copy.deepcopy(warpgroup.local) if warpgroup.local.nbytes else warpgroup.local
        return cls(list(warpgroup.values), list(warpgroup.junk), local, warpgroup.time, places)

    def restore(self, warpgroup: Warpgroup) -> None:
        warpgroup.values, warpgroup.junk, warpgroup.time = list(self.values), list(self.junk), self.time
        warpgroup.local = copy.deepcopy(self.local) if self.local.nbytes else self.local

    def widened(self, other: "State", slots: Collection[int]) -> "State":
        """With junk wherever `other` differs, in those registers or in local memory. Itself, if it has that."""
        junk, local = list(self.junk), self.local
        for slot in slots:
            wider = _wider(self.values[slot], junk[slot], other.values[slot], other.junk[slot])
            if wider is not None:
                junk[slot] = wider
        if (wider := _wider(local.data, local.junk, other.local.data, other.local.junk)) is not None:
            local = copy.copy(local)
            local.junk = wider
        is_same = local is self.local and all(junk[slot] is self.junk[slot] for slot in slots)
        return self if is_same else replace(self, junk=junk, local=local)


def _wider(value: Array, junk: Array | None, other: Array, other_junk: Array | None) -> Array | None:
    none = np.zeros_like(value)
    known = none if junk is None else junk
    wider = known | all_junk(value != other, value.dtype) | (none if other_junk is None else other_junk)
    return wider if (wider != known).any() else None
