"""The skeleton of every kernel that is fed by TMA: consumers first, and then the warps that fill a ring for them."""

from typing import TypeVar

from mmatune.codegen.epilogue.addend import StagedAddend
from mmatune.codegen.epilogue.direct_store import OutputWriter, Scatter, Strips
from mmatune.codegen.epilogue.tma_store import TmaStore
from mmatune.codegen.loads.atoms import AtomLoader
from mmatune.codegen.loads.gather import GatherLoader
from mmatune.codegen.loads.ring import Cursor, Releaser, Ring
from mmatune.codegen.loads.staged_scales import ScaleLoader
from mmatune.codegen.loads.tma import Loader
from mmatune.codegen.loads.weight_scales import WeightScaleLoader
from mmatune.codegen.ptx.builder import ALL_LANES, Reg
from mmatune.codegen.ptx.hopper import Tma, elect, evict_first, set_registers
from mmatune.codegen.skeleton import Skeleton
from mmatune.codegen.threads import Consumer
from mmatune.isa.instructions import WARP
from mmatune.plan import TmaPlan
from mmatune.plan.tma import GATHER_WARPS

_Plan = TypeVar("_Plan", bound=TmaPlan)


class TmaKernel(Skeleton[_Plan]):
    def __init__(self, plan: _Plan) -> None:
        super().__init__(plan)
        ptx = self._ptx
        self._maps = {
            name: Tma(
                ptx,
                ptx.compute("b64", "cvta.param.u64", ptx.variable(f"param_{name}", "b64")),
                evict_first(ptx)
                if param.tensor_map.tensor.removeprefix("packed_") == plan.config.l2_hint
                else None,
                plan.load_space,
                plan.instruction_ctas,
            )
            for name, param in plan.params.items()
            if param.tensor_map
        }
        self._ring = Ring(ptx, plan, self._shared)

    def _set_up(self) -> None:
        ptx, plan = self._ptx, self._plan
        first = plan.consumers * plan.family.member_warps
        loads = self._warp.equals(first)
        self._initialise_barriers(self._thread.equals(first * WARP))
        # With no multicast the loads touch no peer, so they need not wait until the whole cluster has started.
        loads_first = plan.cluster_size > 1 and plan.multicast == 1
        if plan.cluster_size > 1:
            ptx.emit("barrier.cluster.arrive.relaxed.aligned")
            if loads_first:
                ptx.emit("bar.warp.sync", ALL_LANES)  # another lane may be elected to load
            with ptx.when(~loads if loads_first else None):
                ptx.emit("barrier.cluster.wait.aligned")
        else:
            ptx.emit("bar.sync", 0)
        super()._set_up()
        with ptx.when(self._warp >= first, "consumer"):
            ptx.comment("producer")
            self._take_registers(plan.registers.producer)
            with ptx.when(loads):
                with ptx.when(elect(ptx)):
                    self._produce(Loader(ptx, plan, self._ring, self._cta, self._maps))
                    if loads_first:
                        ptx.emit("barrier.cluster.wait")
                    ptx.emit("ret")
                ptx.emit("ret")
            self._beside_loads(first + 1)
            self._scheduler.serve(self._warp)
            ptx.emit("ret")
        self._take_registers(plan.registers.consumer)

    def _beside_loads(self, first: int) -> None:
        """The producer's other warps, from `first`: one for any scales, and two for gathered rows."""
        ptx, plan, ring = self._ptx, self._plan, self._ring
        if plan.copies_scales:
            with ptx.when(self._warp.equals(first)):
                lane = self._thread % WARP
                if plan.scales:
                    self._produce(ScaleLoader(ptx, plan.scales, ring, lane))
                else:
                    self._produce((AtomLoader if plan.microscales else WeightScaleLoader)(ptx, ring, lane))
                if plan.problem.gather:
                    ptx.emit("ret")
        if plan.problem.gather:
            before = plan.threads // WARP - GATHER_WARPS - 1
            with ptx.when(self._warp > before):
                self._produce(GatherLoader(ptx, ring, self._warp - (before + 1), self._thread % WARP))

    def _initialise_barriers(self, chosen: Reg) -> None:
        """One thread does it all: ptxas serialises lanes that each take one, with a fence apiece."""
        ptx = self._ptx
        if self._plan.config.prefetch:
            with ptx.when(self._warp.equals(0)):
                for tma in self._maps.values():
                    tma.prefetch()
        with ptx.when(chosen):
            self._ring.initialise()
            self._initialise_own_barriers()
            self._scheduler.initialise()
        ptx.emit("fence.mbarrier_init.release.cluster")

    def _initialise_own_barriers(self) -> None:
        """Those of the family, past the ring's."""

    def _take_registers(self, count: int) -> None:
        if self._plan.registers.moved:
            set_registers(self._ptx, self._plan.registers.entry, count)

    def _produce(self, loader: Loader | ScaleLoader | AtomLoader | WeightScaleLoader | GatherLoader) -> None:
        with self._scheduler.tiles() as tile:
            if isinstance(loader, Loader):
                self._scheduler.loads_begin()
            loader.load(tile)
        loader.finish()

    def _prepare(self, thread: Consumer) -> None:
        self._cursor, self._releaser = (
            Cursor(self._ring, producer=False),
            Releaser(self._ring, self._cta, thread),
        )
        self._addend = StagedAddend(self._ring, self._cursor, self._releaser, thread)

    def _epilogue(self, thread: Consumer) -> OutputWriter:
        ptx, plan = self._ptx, self._plan
        if plan.stores_by_tma:
            return TmaStore(ptx, plan, self._shared, self._maps, thread, self._addend)
        if plan.stores_from_registers:
            return Scatter(ptx, plan, thread, self._addend)
        return Strips(ptx, plan, thread, self._shared + self._warp * plan.strip.nbytes)
