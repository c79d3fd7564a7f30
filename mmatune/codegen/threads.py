"""Who a thread is. Consumer warpgroups come first, team by team, and the producer's is last."""

from mmatune.codegen.builder import Builder, Reg
from mmatune.isa.instructions import WARP, WARPGROUP, WARPGROUP_WARPS
from mmatune.plan import Plan


class Cta:
    """A CTA's place in its cluster, whose ranks run down the rows, then across, then through the splits."""

    def __init__(self, ptx: Builder, plan: Plan) -> None:
        self._down, self._across = plan.config.cluster
        clustered = plan.cluster_size > 1
        rank = ptx.special("%cluster_ctarank") if clustered else ptx.variable(0)
        self.cluster = ptx.special("%clusterid.x" if clustered else "%ctaid.x")
        self.clusters = ptx.special("%nclusterid.x" if clustered else "%nctaid.x")
        self.tile = rank % plan.multicast
        self.row, self.column = self.tile % self._down, self.tile // self._down
        self.split = rank // plan.multicast

    def rank(self, row: Reg | int, column: Reg | int) -> Reg:
        """That of a CTA which works on the same K."""
        return (self.split * self._across + column) * self._down + row


class Consumer:
    """A computing thread. Its warpgroup is `member` of its team, and has part (`part_m`, `part_n`) of the tile."""

    def __init__(self, ptx: Builder, plan: Plan, thread: Reg, warp: Reg) -> None:
        self._ptx = ptx
        self.warpgroup = warp // WARPGROUP_WARPS
        self.team, self.member = self.warpgroup // plan.team, self.warpgroup % plan.team
        self.part_m, self.part_n = self.member % plan.warpgroups[0], self.member // plan.warpgroups[0]
        self.warp = warp % WARPGROUP_WARPS
        self.lane = thread % WARP
        self.index = thread % WARPGROUP
        self.warp_leader = self.lane.equals(0)
        self.warpgroup_leader = self.index.equals(0)
        self._barrier = self.warpgroup + 1  # barrier 0 is the whole CTA's

    def sync_warpgroup(self) -> None:
        self._ptx.emit("bar.sync", self._barrier, WARPGROUP)

    def any_in_warpgroup(self, condition: Reg) -> Reg:
        """A barrier too."""
        return self._ptx.compute("pred", "bar.red.or.pred", self._barrier, WARPGROUP, condition)
