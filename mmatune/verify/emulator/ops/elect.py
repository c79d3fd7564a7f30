"""Whether it can matter which lane `elect.sync` picks."""

from collections.abc import Sequence
from functools import cached_property

from mmatune.verify.emulator.lanes import Lanes
from mmatune.verify.emulator.machine import Warpgroup
from mmatune.verify.emulator.ptx.control_flow import reachable
from mmatune.verify.emulator.ptx.program import Program
from mmatune.verify.emulator.storage.memory import Array


class Election:
    """The one at `pc`, which puts the leader's number in the register `number`."""

    def __init__(self, program: Program, pc: int, number: int) -> None:
        self._program, self._pc, self._number = program, pc, number

    def matters(self, warpgroup: Warpgroup, teams: Sequence[Lanes]) -> bool:
        """It does not if a team's lanes are alike in all that the rest of the kernel can tell them by."""
        if self._registers is None:
            return True
        clocks = warpgroup.clocks
        states: list[Array] = [clocks.own, clocks.fenced, warpgroup.cluster_arrivals]
        states += [warpgroup.values[slot] for slot in self._registers]
        states += [junk for slot in self._registers if (junk := warpgroup.junk[slot]) is not None]
        return any((state[team.index] != state[team.index[0]]).any() for team in teams for state in states)

    @cached_property
    def _registers(self) -> set[int] | None:
        """All that may be read later, or None if lanes can be told apart in another way."""
        later = list(reachable(self._program.operations, self._pc + 1))
        read = {slot for operation in later for slot in operation.reads}
        by_lane = any(
            operation.quorum
            or operation.opcode.startswith(("activemask", "bar.warp"))
            or "wait_" in operation.opcode
            for operation in later
        )
        return None if by_lane or self._number in read or self._program.local_bytes else read
