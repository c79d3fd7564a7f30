"""Static counts of our SASS against the goals that the best hand-written kernels set. None is a timing.

python -m benchmarks.kernels
"""

import sys
from collections.abc import Iterator

from benchmarks.anatomy import anatomy
from benchmarks.figures import Figure, show
from mmatune.isa.types import TYPES
from mmatune.plan import Plan, TmaPlan
from mmatune.search.guesses import best_guesses
from mmatune.search.model import predicted_us
from mmatune.search.space import Space
from mmatune.toolchain.tools import disassemble
from mmatune.tuning.compiler_pool import build
from mmatune.verify.emulator_check import check_in_emulator
from mmatune.verify.listing import Listing
from mmatune.verify.rules import check
from mmatune.verify.sass import main_loop
from tests.kernels import plan_for

_WIDE = "instr=64x256x16 tile=128x256x64 warps=8x1 stages=4"
_FP8 = "warps=8x1 promote_k=128"
_THIN = "256x256x16384"


def sass_of(plan: Plan) -> str:
    """Of a kernel that is legal, has no spill or remark, and passes the strict emulator."""
    if broken := check(plan):
        raise ValueError(f"{plan.config}: {broken}")
    built = build(plan)
    if built.report.rejection or not (run := check_in_emulator(plan, built.kernel.ptx)).ok:
        raise ValueError(f"{plan.config}: {built.report.rejection or run.detail}")
    return disassemble(built.kernel.cubin)


def _at_most(what: str, count: float, most: int) -> Figure:
    return Figure(f"counted, {what}", f"{count:g}", f"at most {most}" if most else "0", count <= most)


def _in_main_loop(sass: str, *opcodes: str) -> int:
    listing = Listing(sass)
    body = listing.innermost_loop({index for index, each in enumerate(listing.code) if each.is_product})
    return len(set(body) & set(listing.find(*opcodes)))


def main_loops() -> Iterator[Figure]:
    plain = sass_of(plan_for(_WIDE, "4096x4096x4096"))
    yield _at_most("bf16 128x256x64: instructions a step", main_loop(plain).instructions, 43)
    for cluster in ("1x1", "2x1", "1x2"):
        settings = f"{_FP8} instr=64x192x32 tile=128x192x128 stages=4 cluster={cluster}"
        sass = sass_of(plan_for(settings, "4096x4096x7168", "e4m3", scales="block"))
        what = f"block-scaled fp8 128x192x128, cluster {cluster}"
        yield _at_most(f"{what}: instructions a step", main_loop(sass).instructions, 145)
        yield _at_most(f"{what}: global loads in the loop", _in_main_loop(sass, "LDG"), 0)
    for scales in ("block", "none"):
        plan = plan_for(
            f"{_FP8} instr=64x128x32 tile=256x128x128 stages=4", "4096x4096x7168", "e4m3", scales=scales
        )
        value = f"legal, in {plan.turns} turns of {main_loop(sass_of(plan)).instructions // plan.turns} instructions"
        yield Figure(
            f"counted, fp8 256x128 on two consumers, scales {scales}", value, "legal", plan.turns == 2
        )


def prologues() -> Iterator[Figure]:
    cases = {
        "128x256x64": plan_for(_WIDE, "4096x4096x4096"),
        "128x256x64, cluster 2x1": plan_for(f"{_WIDE} cluster=2x1", "4096x4096x4096"),
        "decode, 16 stages": plan_for(
            "instr=64x16x16 tile=64x16x64 warps=4x1 stages=16 swap=yes", "16x8192x8192"
        ),
        "split in a cluster": plan_for(f"{_WIDE} split_k=4 reduce=cluster", "256x4096x4096"),
    }
    for name, plan in cases.items():
        parts = anatomy(sass_of(plan))
        yield _at_most(
            f"{name}: instructions to the first load, the barriers' set-up included", parts.prologue, 120
        )
        yield _at_most(f"{name}: fences on the way", parts.prologue_fences, 1)
        yield _at_most(f"{name}: divisions", parts.divisions, 0)


def cluster_reduction() -> Iterator[Figure]:
    plan = plan_for("instr=64x64x16 tile=64x64x64 warps=4x1 stages=8 split_k=8 reduce=cluster", _THIN)
    assert isinstance(plan, TmaPlan)
    yield _at_most(f"{_THIN} in 8 splits: device-wide fences", anatomy(sass_of(plan)).device_fences, 0)
    received = plan.pieces.nbytes / (plan.config.tile[0] * plan.config.tile[1] * TYPES[plan.sum_type].size)
    yield _at_most(f"{_THIN} in 8 splits: the largest share over the mean", received, 1)
    space = Space(plan.problem, plan.gpu, {})
    fastest = best_guesses(space, lambda config: predicted_us(space.plan(config)))[0]
    yield Figure(f"predicted, {_THIN}", f"{predicted_us(space.plan(fastest)):.1f} us, for {fastest}")


def addend() -> Iterator[Figure]:
    listing = Listing(sass_of(plan_for(_WIDE, "4096x4096x4096", beta=1)))
    yield _at_most("beta, 128x256x64: global loads by the consumers", len(listing.find("LDG")), 0)


def figures() -> Iterator[Figure]:
    for part in (main_loops, prologues, cluster_reduction, addend):
        yield from part()


if __name__ == "__main__":
    sys.exit(show(figures()))
