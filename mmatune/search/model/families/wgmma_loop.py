"""What a warp does in one K step of our main loop: estimated from its order, or counted in its SASS.

Only finalists are counted from SASS, because disassembling takes longer than timing.
"""

from functools import cache
from typing import NamedTuple

from mmatune.arithmetic import ceil_div
from mmatune.plan import WgmmaPlan
from mmatune.plan.families.wgmma_order import Loop
from mmatune.plan.weights import unpack_instructions
from mmatune.search.model.skeleton import OUTER_PROMOTION, add_instructions, sums_per_thread
from mmatune.verify.sass import MainLoop

# Instructions that ptxas makes of each operation. A test holds their sum to the SASS.
_OPERATION = {"acquire": 11, "issue": 2, "retire": 1, "release": 3, "load": 2, "promote": 0}
_WGMMA = 4  # with its descriptors
_FRAGMENT = 1  # an ldmatrix and its address, less the descriptor that it replaces
_FRAGMENT_WEIGHTS = 8  # that a thread holds
_BACK_EDGE = 7
_CURSOR = 4  # those of an acquire that move on to the next slot, which ptxas puts behind the wgmmas
_FRAGMENT_WAIT = 16  # shared memory's latency, as instructions of a warp


class StepCounts(NamedTuple):
    """`stalled` instructions run with no wgmma of the warp in flight. `code` is the whole body."""

    instructions: float
    stalled: float
    drains: float
    spills: float
    code: float


class _Body(NamedTuple):
    """Instructions of one pass other than adds, and the accumulator blocks that it promotes."""

    instructions: int
    stalled: int
    drains: int
    blocks: int
    stalled_blocks: int
    stalled_loads: int


def step_counts(plan: WgmmaPlan, sass: MainLoop | None = None) -> StepCounts:
    config, loop = plan.config, plan.loop
    unpacking = unpack_instructions(plan.problem, plan.weight_scales) if plan.weight_scales else 0
    body = _walk(loop, _FRAGMENT + round(_FRAGMENT_WEIGHTS * unpacking))
    block = config.instr[1] // 2 * add_instructions(plan)
    steps: float = loop.steps
    if sass is None:
        code, stalled, drains, spills = body.instructions + body.blocks * block, body.stalled, body.drains, 0
    else:  # ptxas may have unrolled the body further
        steps = sass.wgmmas / (plan.repeats[0] * plan.repeats[1] * config.tile[2] // config.instr[2])
        code, stalled, drains, spills = sass.instructions, sass.stalled, sass.drains, sass.spills
    # The adds of a promotion and the latency of a fragment are known better from the order than from SASS.
    delays = body.stalled_blocks * block + body.stalled_loads * _FRAGMENT_WAIT
    # A promotion outside the body drains it.
    outer = config.tile[2] / config.promote_k if config.promote_k and not loop.promotes else 0.0
    outer_instructions = outer * (sums_per_thread(plan) * add_instructions(plan) + OUTER_PROMOTION)
    return StepCounts(
        instructions=code / steps + outer_instructions + (0 if sass else _scale_instructions(plan)),
        stalled=stalled / steps + delays / loop.steps + outer_instructions,
        drains=drains / steps + outer,
        spills=spills / steps,
        code=code,
    )


def _scale_instructions(plan: WgmmaPlan) -> float:
    """That read and multiply a step's block scales. They run while its wgmmas do."""
    if not (scales := plan.scales):
        return 0.0
    pairs = plan.part[1] // 8 if plan.config.swap else plan.repeats[0]
    return scales.sets * (1 + pairs + ceil_div(plan.own_scales, 4) + 2 * pairs * plan.own_scales)


@cache
def stages_in_use(loop: Loop) -> int:
    """The stages of the ring that are not being loaded.

    A consumer that holds two gives the older back as soon as its wgmmas end, so the two count as one.
    """
    return max(loop.stages_held - 1, 1)


@cache
def _walk(loop: Loop, fragment: int) -> _Body:
    instructions, stalled, drains, blocks, stalled_blocks, stalled_loads = _BACK_EDGE, 0, 0, 0, 0, 0
    issued = -1
    idle = all(op.kind != "retire" for op in loop.drain)  # then the pass before left nothing in flight
    stalled += _BACK_EDGE * idle
    for kind, of in loop.body:
        cost = _OPERATION[kind]
        if kind == "load":
            cost += fragment * len(loop.groups[of].ks) * len(loop.groups[of].bands)
            stalled_loads += idle
        elif kind == "promote":
            blocks += len(loop.groups[of].blocks)
            stalled_blocks += len(loop.groups[of].blocks) * idle
        instructions += cost
        stalled += (cost - _CURSOR * (kind == "acquire")) * idle
        if kind == "issue":
            instructions += _WGMMA * len(loop.groups[of].ks) * len(loop.groups[of].blocks)
            issued, idle = of, False
        elif kind == "retire" and of == issued and not idle:
            drains, idle = drains + 1, True
    return _Body(instructions, stalled, drains, blocks, stalled_blocks, stalled_loads)
