"""Who a thread is. Consumer warpgroups come first, and the producer's is last."""

from mmatune.codegen.builder import Builder, Reg
from mmatune.isa.instructions import WARP, WARPGROUP, WARPGROUP_WARPS
from mmatune.plan import Plan


class Consumer:
    """A computing thread. Its warpgroup has part (`part_m`, `part_n`) of the tile."""

    def __init__(self, ptx: Builder, plan: Plan, thread: Reg, warp: Reg) -> None:
        self._ptx = ptx
        self.warpgroup = warp // WARPGROUP_WARPS
        self.part_m = self.warpgroup % plan.warpgroups[0]
        self.part_n = self.warpgroup // plan.warpgroups[0]
        self.warp = warp % WARPGROUP_WARPS
        self.lane = thread % WARP
        self.warp_leader = self.lane.equals(0)
        self.warpgroup_leader = (thread % WARPGROUP).equals(0)
        self._barrier = self.warpgroup + 1  # barrier 0 is the whole CTA's

    def sync_warpgroup(self) -> None:
        self._ptx.emit("bar.sync", self._barrier, WARPGROUP)
