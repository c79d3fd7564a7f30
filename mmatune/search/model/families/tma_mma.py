"""The work of one of our tma_mma kernels. No timing of these cards stands behind it."""

from mmatune.arithmetic import ceil_div
from mmatune.plan import TmaMmaPlan
from mmatune.search.model import skeleton, tma
from mmatune.search.model.families.warp import fragment_loads, promotion_instructions
from mmatune.search.model.work import SCHEDULERS, Work
from mmatune.verify.sass import MainLoop

_STEP, _SLICE = 18, 2  # instructions, beside the loads and the products
_FIRST_LOADS = 8  # instructions that a step's first product waits for, or as long
_STREAMS = 2  # warps that keep a scheduler's tensor core busy; more only read shared memory more


def step_instructions(plan: TmaMmaPlan) -> float:
    """Of one warp in one K step, less any promotion."""
    operands = zip(plan.warp_tiles, plan.part, plan.block, strict=True)
    each = _SLICE + plan.repeats[0] * plan.repeats[1] + sum(fragment_loads(plan, *one) for one in operands)
    return _STEP + plan.slices * each + sum(staged.atoms for staged in plan.microscales)


def describe(plan: TmaMmaPlan, sass: MainLoop | None = None) -> Work:
    config, gpu, problem, tile_k = plan.config, plan.gpu, plan.problem, plan.config.tile[2]
    rate = problem.peak_on(gpu) / (gpu.sm_count * gpu.clock_mhz * 1e6 * SCHEDULERS)
    beside = min(ceil_div(plan.clusters, gpu.sm_count), config.ctas_per_sm)
    per_scheduler = ceil_div(plan.team * beside, SCHEDULERS) / beside
    runs = tile_k / config.promote_k if config.promote_k else 0.0
    promoting = promotion_instructions(plan) + min(runs, 1) * skeleton.OUTER_PROMOTION if runs else 0.0
    instructions = step_instructions(plan) + promoting
    fields = tma.fields(plan, instructions * config.unroll)
    fields["store_instructions"] *= skeleton.queueing(plan.team)
    return Work(
        **fields,
        async_clocks=0.0,
        sync_clocks=0.0,
        native_clocks=per_scheduler * 2 * plan.part[0] * plan.part[1] * tile_k / rate,
        read_bytes=plan.team * sum(plan.part) * tile_k * plan.input_bits / 8,
        lookahead=config.stages - 1,
        streams=min(ceil_div(plan.team, SCHEDULERS), _STREAMS),
        warps_per_scheduler=per_scheduler,
        instructions=instructions,
        stalled_instructions=_STEP + _FIRST_LOADS + promoting,
        drains=runs,
        spilled_registers=sass.spills / config.unroll if sass else 0.0,
    )
