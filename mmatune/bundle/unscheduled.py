"""The launches in stored bundles whose kernels work out their own order of tiles, and take no parameters for it.

Such a wgmma kernel reads its scales and addend from global memory. If it reduces in a cluster, it keeps a tile
of sums beside the ring, and stores by TMA.
"""

from mmatune.plan import Plan, WarpPlan, WgmmaPlan


class _Warp(WarpPlan):
    def schedule(self, clusters: int) -> dict[str, int]:
        return {}


class _Wgmma(WgmmaPlan):
    scales = None
    addend_stages = 0

    def schedule(self, clusters: int) -> dict[str, int]:
        return {}

    @property
    def stores_from_registers(self) -> bool:
        return self.config.swap and not self.output_aligned

    @property
    def _other_barriers(self) -> int:
        return self.pingpong_barriers + (2 * self.consumers if self.cluster_splits > 1 else 0)

    def _ring_bytes(self, stages: int) -> int:
        return stages * self.stage_bytes + (
            self.consumers * self.part_bytes if self.cluster_splits > 1 else 0
        )


def unscheduled(plan: Plan) -> Plan:
    stored = object.__new__(_Wgmma if isinstance(plan, WgmmaPlan) else _Warp)
    Plan.__init__(stored, plan.problem, plan.config, plan.gpu)
    return stored
