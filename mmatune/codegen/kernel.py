"""The kernel's skeleton: parameters, set-up, and the two roles that its parts fill in."""

from msgspec import UNSET

from mmatune.codegen.builder import Builder
from mmatune.codegen.epilogue import Epilogue
from mmatune.codegen.hopper import Tma, elect, set_registers, uniform
from mmatune.codegen.loads import Loader
from mmatune.codegen.mainloop import MainLoop
from mmatune.codegen.ring import Ring
from mmatune.codegen.scheduler import Scheduler
from mmatune.codegen.threads import Consumer
from mmatune.isa.instructions import WARP, WARPGROUP_WARPS
from mmatune.isa.smem import SWIZZLE_ALIGNMENT
from mmatune.plan import ENTRY, Plan

_SHARED = "shared_memory"


def generate(plan: Plan) -> str:
    """The PTX of a legal plan. It depends on the problem's types and layouts, never on its sizes."""
    problem = plan.problem
    params = [
        f"  .param .u32 param_{name}"
        if param.tensor_map is UNSET
        else f"  .param .align 64 .b8 param_{name}[128]"
        for name, param in plan.params.items()
    ]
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
            ",\n".join(params),
            ")",
            f".reqntid {plan.threads}, 1, 1",
            ".minnctapersm 1",  # without it ptxas drops setmaxnreg from a small kernel
            _body(plan),
            "",
        ]
    )


def _body(plan: Plan) -> str:
    ptx, registers = Builder(), plan.registers
    maps = {
        name: Tma.of_param(ptx, f"param_{name}")
        for name, p in plan.params.items()
        if p.tensor_map is not UNSET
    }
    scheduler = Scheduler(
        ptx, plan, *(ptx.compute("b32", "ld.param.u32", f"[param_{name}]") for name in "mnk")
    )
    shared = ptx.special(_SHARED)
    ring = Ring(ptx, plan, shared)
    thread = ptx.special("%tid.x")
    warp = uniform(ptx, thread // WARP)
    producer_warp = plan.consumers * WARPGROUP_WARPS

    with ptx.when(thread.equals(0)):
        for tma in maps.values():
            tma.prefetch()
        ring.initialise()
    ptx.emit("bar.sync", 0)

    with ptx.when(warp >= producer_warp, "consumer"):
        ptx.comment("producer")
        if registers.moved:
            set_registers(ptx, registers.entry, registers.producer)
        with ptx.when(warp.equals(producer_warp)), ptx.when(elect(ptx)):
            loader = Loader(ptx, plan, ring, maps["a"], maps["b"])
            with scheduler.tiles() as tile:
                loader.load(tile)
        ptx.emit("ret")

    if registers.moved:
        set_registers(ptx, registers.entry, registers.consumer)
    consumer = Consumer(ptx, plan, thread, warp)
    main_loop = MainLoop(ptx, plan, ring, consumer)
    epilogue = Epilogue(ptx, plan, shared, maps, consumer)
    with scheduler.tiles() as tile:
        epilogue.store(tile, main_loop.compute(tile))
    epilogue.drain()
    ptx.emit("ret")
    return ptx.body()
