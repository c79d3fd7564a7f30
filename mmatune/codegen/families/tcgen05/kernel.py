"""The tcgen05 kernel: the TMA skeleton, whose main loop is shared by a warp that issues and warps that collect."""

from mmatune.codegen.accumulator import Accumulator
from mmatune.codegen.families.tcgen05.accumulators import Accumulators
from mmatune.codegen.families.tcgen05.collector import Collector
from mmatune.codegen.families.tcgen05.issuer import Issuer
from mmatune.codegen.launch_control import LaunchControl
from mmatune.codegen.ptx.blackwell import CtaGroup, fence_after_sync, fence_before_sync
from mmatune.codegen.ptx.builder import ALL_LANES
from mmatune.codegen.scheduler import Tile
from mmatune.codegen.threads import Consumer
from mmatune.codegen.tma_kernel import TmaKernel
from mmatune.isa.instructions import WARP
from mmatune.plan import Tcgen05Plan

_ALLOCATED, _FINISHED = 1, 2  # barriers of the epilogue's warps and the issuing one


class Tcgen05Kernel(TmaKernel[Tcgen05Plan]):
    admits_dependents_at_entry = False  # one might take the tensor memory, and then wait for this kernel

    def __init__(self, plan: Tcgen05Plan) -> None:
        super().__init__(plan)
        self._accumulators = Accumulators(self._ptx, plan, self._ring.end)
        self._group = CtaGroup(self._ptx, plan.instruction_ctas)
        if plan.takes_over_work:
            self._scheduler = LaunchControl(self._ptx, plan, self._cta, self._accumulators.end)

    def _initialise_own_barriers(self) -> None:
        self._accumulators.initialise()

    def _beside_loads(self, first: int) -> None:
        with self._ptx.when(self._warp.equals(first)):
            self._issue()
        super()._beside_loads(first + 1)

    def _issue(self) -> None:
        """This warp also owns the tensor memory."""
        ptx, plan, ring = self._ptx, self._plan, self._accumulators
        self._group.allocate(ring.allocation, plan.allocated_columns)
        self._meet(_ALLOCATED)
        if plan.pdl:
            ptx.emit("griddepcontrol.launch_dependents")
        with ptx.when((self._cta.tile % 2).equals(0) if plan.instruction_ctas > 1 else None):
            issuer = Issuer(self._ring, ring, self._cta)
            with self._scheduler.tiles() as tile:
                issuer.multiply(tile)
        ptx.emit("bar.warp.sync", ALL_LANES)
        self._meet_at_the_end()
        self._group.free(ring.base(), plan.allocated_columns)
        ptx.emit("ret")

    def _meet(self, barrier: int) -> None:
        fence_before_sync(self._ptx)
        self._ptx.emit("bar.sync", barrier, (self._plan.consumers + 1) * WARP)
        fence_after_sync(self._ptx)

    def _meet_at_the_end(self) -> None:
        """No CTA of a cluster may leave, or free its columns, while another may yet reach it.

        The cluster's barrier does not wait for the threads that have left.
        """
        if self._plan.cluster_size == 1:
            return self._meet(_FINISHED)
        fence_before_sync(self._ptx)
        self._ptx.emit("barrier.cluster.arrive.aligned")
        self._ptx.emit("barrier.cluster.wait.aligned")
        return fence_after_sync(self._ptx)

    def _prepare(self, thread: Consumer) -> None:
        super()._prepare(thread)
        self._meet(_ALLOCATED)
        self._collector = Collector(self._accumulators, self._cta, thread)

    def _main_loop(self, tile: Tile) -> Accumulator:
        return self._collector.collect(tile)

    def _leave(self) -> None:
        self._meet_at_the_end()
