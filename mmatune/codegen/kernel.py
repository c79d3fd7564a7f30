"""The kernel's skeleton: parameters, set-up, and the two roles that its parts fill in."""

from mmatune.codegen.builder import Builder
from mmatune.codegen.epilogue import Epilogue
from mmatune.codegen.hopper import Tma, elect, evict_first, set_registers, uniform
from mmatune.codegen.loads import Loader
from mmatune.codegen.mainloop import MainLoop
from mmatune.codegen.reduction import Reduction, ThroughCluster, ThroughWorkspace
from mmatune.codegen.ring import Cursor, Releaser, Ring
from mmatune.codegen.scheduler import Scheduler
from mmatune.codegen.threads import Consumer, Cta
from mmatune.codegen.turns import Turns
from mmatune.isa.instructions import WARP, WARPGROUP_WARPS
from mmatune.isa.smem import SWIZZLE_ALIGNMENT
from mmatune.launch import Param
from mmatune.plan import BARRIER_BYTES, ENTRY, Plan

_SHARED = "shared_memory"


def generate(plan: Plan) -> str:
    """The PTX of a legal plan. It depends on the problem's types and layouts, never on its sizes."""
    problem = plan.problem
    return "\n".join(
        [
            f"// mmatune: {problem.a} ({problem.a_layout}) x {problem.b} ({problem.b_layout}) -> {problem.out}",
            f"// {plan.config}",
            ".version 8.0",
            f".target {plan.gpu.arch}",
            ".address_size 64",
            "",
            f".extern .shared .align {SWIZZLE_ALIGNMENT} .b8 {_SHARED}[];",
            "",
            f".visible .entry {ENTRY}(",
            ",\n".join(f"  .param {_declaration(name, param)}" for name, param in plan.params.items()),
            ")",
            f".reqntid {plan.threads}, 1, 1",
            f".minnctapersm {plan.config.ctas_per_sm}",  # without it ptxas drops setmaxnreg from a small kernel
            *([f".reqnctapercluster {plan.cluster_size}, 1, 1"] if plan.cluster_size > 1 else []),
            _Kernel(plan).body(),
            "",
        ]
    )


def _declaration(name: str, param: Param) -> str:
    if param.tensor_map:
        return f".align 64 .b8 param_{name}[128]"
    return f"{'.u64' if param.pointer else '.u32'} param_{name}"


class _Kernel:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._ptx = plan, (ptx := Builder())
        self._maps = {
            name: Tma(
                ptx,
                ptx.compute("b64", "cvta.param.u64", ptx.variable(f"param_{name}", "b64")),
                evict_first(ptx) if param.tensor_map.tensor == plan.config.l2_hint else None,
            )
            for name, param in plan.params.items()
            if param.tensor_map
        }
        m, n, k = (ptx.compute("b32", "ld.param.u32", f"[param_{name}]") for name in "mnk")
        self._rows, columns = (n, m) if plan.config.swap else (m, n)
        self._cta = Cta(ptx, plan)
        self._scheduler = Scheduler(ptx, plan, self._cta, self._rows, columns, k)
        self._shared = ptx.special(_SHARED)
        self._ring = Ring(ptx, plan, self._shared)
        self._reduction_barriers = self._ring.end + plan.turn_barriers * BARRIER_BYTES
        self._thread = ptx.special("%tid.x")
        self._warp = uniform(ptx, self._thread // WARP)

    def body(self) -> str:
        ptx, producer_warp = self._ptx, self._plan.consumers * WARPGROUP_WARPS
        self._set_up()
        with ptx.when(self._warp >= producer_warp, "consumer"):
            ptx.comment("producer")
            self._take_registers(self._plan.registers.producer)
            with ptx.when(self._warp.equals(producer_warp)), ptx.when(elect(ptx)):
                self._produce()
            ptx.emit("ret")
        self._take_registers(self._plan.registers.consumer)
        self._consume()
        ptx.emit("ret")
        return ptx.body()

    def _set_up(self) -> None:
        ptx, plan = self._ptx, self._plan
        # Three warps set up side by side: on a small problem this is on the critical path.
        with ptx.when(self._thread < plan.config.stages):
            self._ring.initialise(slot=self._thread)
        if plan.turn_barriers or plan.cluster_splits > 1:
            with ptx.when(self._thread.equals(WARP)):
                Turns.initialise(ptx, plan, self._ring.end)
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
        if plan.pdl:
            # Everything above may overlap the kernel before, and the next one's set-up may overlap the rest.
            ptx.emit("griddepcontrol.wait")
            ptx.emit("griddepcontrol.launch_dependents")

    def _take_registers(self, count: int) -> None:
        if self._plan.registers.moved:
            set_registers(self._ptx, self._plan.registers.entry, count)

    def _produce(self) -> None:
        loader = Loader(self._ptx, self._plan, self._ring, self._cta, self._maps)
        with self._scheduler.tiles() as tile:
            loader.load(tile)
        loader.finish()

    def _consume(self) -> None:
        ptx, plan, ring = self._ptx, self._plan, self._ring
        thread = Consumer(ptx, plan, self._thread, self._warp)
        cursor = Cursor(ring, producer=False)
        main_loop = MainLoop(ptx, plan, ring, cursor, Releaser(ring, self._cta, thread), thread)
        turns = Turns(ptx, plan, ring.end, thread, cursor)
        reduction = self._reduction(thread)
        epilogue = Epilogue(ptx, plan, self._shared, self._maps, thread)
        with self._scheduler.tiles() as tile, turns.take(tile.passes * plan.config.unroll):
            accumulator = main_loop.compute(tile.passes, all_issued=turns.hand_over)
            with reduction.completed(tile, accumulator):
                epilogue.store(tile, accumulator, reduction.owns)
        reduction.finish()
        epilogue.drain()

    def _reduction(self, thread: Consumer) -> Reduction:
        common = self._ptx, self._plan, self._cta, thread, self._rows
        if self._plan.cluster_splits > 1:
            return ThroughCluster(*common, self._shared, self._reduction_barriers)
        return ThroughWorkspace(*common) if self._plan.uses_workspace else Reduction(*common)
