"""A small problem on which a kernel's own PTX shows all of its behaviour."""

from dataclasses import dataclass

from mmatune.isa.smem import TMA_ALIGNMENT
from mmatune.launch import Launch
from mmatune.plan import Plan
from mmatune.verify.emulator import emulate


@dataclass(frozen=True)
class Rehearsal:
    ok: bool
    detail: str


def rehearse(plan: Plan, ptx: str) -> Rehearsal:
    """Run the text in the emulator, strictly, and compare with float64."""
    launch = small_launch(plan)
    run = emulate(ptx, launch, strict=True)
    if run.faults or run.comparison is None:
        return Rehearsal(False, "; ".join(map(str, run.faults)))
    return Rehearsal(run.ok, f"on {launch.problem.shape}, {run.comparison.detail}, with no race")


def small_launch(plan: Plan) -> Launch:
    """One CTA takes four tiles, three of them ragged.

    K wraps the ring, spans two promotions and ends in a short step. Its steps are no multiple of the
    stages, so each tile starts in another slot: one tile to a CTA would hide mistakes of phase.
    """
    config = plan.config
    tile_m, tile_n, tile_k = config.tile
    steps = max(config.stages, 2 * (config.promote_k or 0) // tile_k) + 1
    steps += steps % config.stages == 0
    unit = TMA_ALIGNMENT // plan.input_size
    spare_m = 21 if plan.a.k_major else 24  # a contiguous M has to keep the rows aligned
    spare_n = max(tile_n // 2 // 8 * 8, 8)
    return plan.resized(tile_m + spare_m, tile_n + spare_n, (steps - 1) * tile_k + unit).launch(ctas=1)
