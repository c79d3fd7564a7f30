"""The wgmma kernel: the skeleton with a producer warpgroup, a ring of barriers, and TMA."""

from contextlib import AbstractContextManager

from mmatune.codegen.accumulator import Accumulator
from mmatune.codegen.epilogue.direct_store import OutputWriter, Scatter, Strips
from mmatune.codegen.epilogue.tma_store import TmaStore
from mmatune.codegen.families.wgmma.mainloop import MainLoop
from mmatune.codegen.families.wgmma.pingpong import PingPong
from mmatune.codegen.loads.ring import Cursor, Releaser, Ring
from mmatune.codegen.loads.tma import Loader
from mmatune.codegen.ptx.hopper import Tma, elect, evict_first, set_registers
from mmatune.codegen.reduction.split_k import Reduction, ThroughCluster
from mmatune.codegen.scheduler import Tile
from mmatune.codegen.skeleton import Skeleton
from mmatune.codegen.threads import Consumer
from mmatune.isa.families.wgmma import WARPGROUP_WARPS
from mmatune.isa.instructions import WARP
from mmatune.plan import WgmmaPlan
from mmatune.plan.tma import BARRIER_BYTES


class WgmmaKernel(Skeleton[WgmmaPlan]):
    def __init__(self, plan: WgmmaPlan) -> None:
        super().__init__(plan)
        ptx = self._ptx
        self._maps = {
            name: Tma(
                ptx,
                ptx.compute("b64", "cvta.param.u64", ptx.variable(f"param_{name}", "b64")),
                evict_first(ptx)
                if param.tensor_map.tensor.removeprefix("packed_") == plan.config.l2_hint
                else None,
            )
            for name, param in plan.params.items()
            if param.tensor_map
        }
        self._ring = Ring(ptx, plan, self._shared)
        self._reduction_barriers = self._ring.end + plan.pingpong_barriers * BARRIER_BYTES

    @property
    def ptx_version(self) -> str:
        return "8.4" if {self._plan.problem.a, self._plan.problem.b} == {"s8", "u8"} else super().ptx_version

    def _set_up(self) -> None:
        ptx, producer_warp = self._ptx, self._plan.consumers * WARPGROUP_WARPS
        self._initialise_barriers()
        super()._set_up()
        with ptx.when(self._warp >= producer_warp, "consumer"):
            ptx.comment("producer")
            self._take_registers(self._plan.registers.producer)
            with ptx.when(self._warp.equals(producer_warp)), ptx.when(elect(ptx)):
                self._produce()
            ptx.emit("ret")
        self._take_registers(self._plan.registers.consumer)

    def _initialise_barriers(self) -> None:
        ptx, plan = self._ptx, self._plan
        # Three warps set up side by side: on a small problem this is on the critical path.
        with ptx.when(self._thread < plan.config.stages):
            self._ring.initialise(slot=self._thread)
        if plan.pingpong_barriers or plan.cluster_splits > 1:
            with ptx.when(self._thread.equals(WARP)):
                PingPong.initialise(ptx, plan, self._ring.end)
                if plan.cluster_splits > 1:
                    ThroughCluster.initialise(ptx, plan, self._reduction_barriers)
        if plan.config.prefetch:
            with ptx.when(self._thread.equals(2 * WARP)):
                for tma in self._maps.values():
                    tma.prefetch()
        ptx.emit("fence.mbarrier_init.release.cluster")
        if plan.cluster_size > 1:
            ptx.emit("barrier.cluster.arrive.relaxed.aligned")
            ptx.emit("barrier.cluster.wait.aligned")
        else:
            ptx.emit("bar.sync", 0)

    def _take_registers(self, count: int) -> None:
        if self._plan.registers.moved:
            set_registers(self._ptx, self._plan.registers.entry, count)

    def _produce(self) -> None:
        loader = Loader(self._ptx, self._plan, self._ring, self._cta, self._maps)
        with self._scheduler.tiles() as tile:
            loader.load(tile)
        loader.finish()

    def _prepare(self, thread: Consumer) -> None:
        ptx, plan, ring = self._ptx, self._plan, self._ring
        cursor = Cursor(ring, producer=False)
        self._loop = MainLoop(ptx, plan, ring, cursor, Releaser(ring, self._cta, thread), thread)
        self._pingpong = PingPong(ptx, plan, ring.end, thread, cursor)

    def _tile_scope(self, tile: Tile) -> AbstractContextManager[None]:
        return self._pingpong.take(tile.passes * self._plan.config.unroll)

    def _main_loop(self, tile: Tile) -> Accumulator:
        return self._loop.compute(tile, all_issued=self._pingpong.hand_over)

    def _reduction(self, thread: Consumer) -> Reduction:
        if self._plan.cluster_splits == 1:
            return super()._reduction(thread)
        return ThroughCluster(
            self._ptx, self._plan, self._cta, thread, self._rows, self._shared, self._reduction_barriers
        )

    def _epilogue(self, thread: Consumer) -> OutputWriter:
        ptx, plan = self._ptx, self._plan
        if plan.output_aligned:
            return TmaStore(ptx, plan, self._shared, self._maps, thread)
        if plan.config.swap:
            return Scatter(ptx, plan, thread)
        return Strips(ptx, plan, thread, self._shared + self._warp * plan.strip.nbytes)
