"""The kernel of CUTLASS's that is nearest to one of ours."""

from typing import Any

from mmatune.config import Config
from mmatune.errors import InputError
from mmatune.export.cutlass import sm80, sm90
from mmatune.export.cutlass.draft import PINS, Draft
from mmatune.export.cutlass.spelling import functors
from mmatune.isa.gpus import Gpu
from mmatune.isa.instructions import shapes
from mmatune.isa.types import FP8
from mmatune.plan import Plan
from mmatune.problem import SCALE_BLOCK, Problem


def _has_wgmma(problem: Problem, arch: str) -> bool:
    return bool(shapes(arch, "wgmma", problem.a, problem.b, problem.acc))


def nearest(problem: Problem, config: Config, arch: str, shared_limit: int) -> Draft:
    """Raises `InputError` for a problem that no exported kernel computes."""
    return adapted(Draft(problem, config, arch, shared_limit))


def adapted(draft: Draft) -> Draft:
    problem, config, arch = draft.problem, draft.config, draft.arch
    functors(problem)  # which refuses an activation that it lacks
    beyond_sm80 = problem.scales != "none" or bool(problem.bias and problem.beta)
    if config.family == "wgmma" or (beyond_sm80 and _has_wgmma(problem, arch)):
        sm90.nearest(draft)
    else:
        sm80.nearest(draft)
    draft.fix_knobs()
    return draft


def expressible(plan: Plan) -> str | None:
    """Why CUTLASS cannot express a legal plan as it is, or None if it can."""
    try:
        changes = nearest(plan.problem, plan.config, plan.gpu.arch, plan.gpu.smem_per_block).changes
    except InputError as refusal:
        return str(refusal)
    return changes[0] if changes else None


def pins(problem: Problem, gpu: Gpu) -> dict[str, Any]:
    """The knobs that have one value in every plan of this problem that CUTLASS expresses."""
    fixed = dict(PINS)
    if problem.scales == "block":
        fixed["promote_k"] = SCALE_BLOCK
    elif problem.a not in FP8 or problem.acc != "f32":
        fixed["promote_k"] = None
    if not _has_wgmma(problem, gpu.arch):
        fixed |= {"family": "mma", "raster": "n"}
    return fixed
