"""Ping-pong: two teams take tiles in turn, so that one's epilogue hides under the other's main loop.

The turns also keep the ring right. A parity cannot tell one lap from the next but one, so a team may
wait on a slot only after the other has waited on all the earlier ones.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from mmatune.codegen.loads.ring import Cursor
from mmatune.codegen.ptx.builder import Address, Builder, Reg
from mmatune.codegen.ptx.hopper import Mbarrier
from mmatune.codegen.threads import Consumer
from mmatune.plan import WgmmaPlan
from mmatune.plan.tma import BARRIER_BYTES


class PingPong:
    """With one team it emits nothing."""

    @staticmethod
    def initialise(ptx: Builder, plan: WgmmaPlan, barriers: Reg) -> None:
        for team in range(plan.pingpong_barriers):
            Mbarrier(ptx, Address(barriers, team * BARRIER_BYTES)).init(plan.team_warps)

    def __init__(
        self, ptx: Builder, plan: WgmmaPlan, barriers: Reg, thread: Consumer, cursor: Cursor
    ) -> None:
        self._ptx, self._thread, self._cursor, self._alone = ptx, thread, cursor, plan.teams == 1
        if not self._alone:
            self._ours = Mbarrier(ptx, Address(barriers + thread.team * BARRIER_BYTES))
            self._theirs = Mbarrier(ptx, Address(barriers + (thread.team ^ 1) * BARRIER_BYTES))
            self._parity = ptx.variable(thread.team ^ 1)  # the first team's first wait passes at once
            self._waiting = ptx.variable(thread.team)

    @contextmanager
    def take(self, steps: Reg) -> Iterator[None]:
        """Run the block if this tile is the team's. If it is not, pass over its `steps` in the ring."""
        if self._alone:
            yield
            return
        ours = self._waiting.equals(0)
        self._waiting.set(self._waiting ^ 1)
        with self._ptx.when(~ours, "our_tile"):
            self._cursor.skip(steps)
        with self._ptx.when(ours, "their_tile"):
            self._ours.wait(self._parity)
            self._parity.set(self._parity ^ 1)
            yield

    def hand_over(self) -> None:
        if not self._alone:
            self._theirs.arrive(self._thread.warp_leader)
