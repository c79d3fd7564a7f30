"""A small problem on which a kernel's own PTX shows all of its behaviour."""

from dataclasses import dataclass, replace
from math import prod

import msgspec
import numpy as np

from mmatune.arithmetic import ceil_div
from mmatune.errors import InputError
from mmatune.isa.types import FP8, TYPES
from mmatune.launch import Launch
from mmatune.plan import Plan
from mmatune.plan.sources import CHUNK
from mmatune.problem import SCALE_BLOCK, Problem
from mmatune.problem.routing import BALANCED, groups_of
from mmatune.problem.weights import PACKED_BYTES
from mmatune.verify.accuracy import Summation
from mmatune.verify.compare import Array
from mmatune.verify.emulator import emulate
from mmatune.verify.operands import Operands, random_indices, random_operands
from mmatune.verify.picking import picked

_BATCH = 2
_LINE = 64  # elements, which are whole chunks in every type
_MANY_SPLITS = 8
_MANY_GROUPS, _WILD_ROWS = 35, 13
_SAMPLE_STEP = 7  # between rows or columns: under the least that a warp or an instruction covers, and odd
_LARGE_BLOCK = 128 * 128
_SPLIT_DEPTH = 1024  # of K in all splits together, beyond which each gets only one promotion and its tail


@dataclass(frozen=True)
class EmulatorCheck:
    ok: bool
    detail: str


def check_in_emulator(plan: Plan, ptx: str, launches: int | None = None) -> EmulatorCheck:
    """Run the text in the emulator, strictly, and compare with float64 and with the error model.

    The emulator launches a kernel with a workspace twice, since each launch relies on what the last one left.
    """
    launch = small_launch(plan)
    operands = random_operands(launch.problem, seed=0)
    sums_show = _sums_show(plan)
    try:
        run = emulate(
            ptx, launch, strict=True, seed=0, launches=launches, probe=not sums_show or plan.problem.batch > 1
        )
    except InputError as error:
        return EmulatorCheck(False, str(error))
    if run.faults or run.comparison is None or run.output is None:
        return EmulatorCheck(False, "; ".join(map(str, run.faults)))
    if not run.ok:
        return EmulatorCheck(False, f"on {launch.problem.shape}, {run.comparison.detail}")
    if sums_show and not _sums_as_promised(replace(plan, problem=launch.problem), operands, run.output):
        return EmulatorCheck(
            False, f"on {launch.problem.shape}, the bits are not those of this promote_k and split_k"
        )
    if plan.problem.groups and (flaw := _under_a_wild_routing(plan, ptx)):
        return EmulatorCheck(
            False, f"with {_MANY_GROUPS} groups, and offsets and indices out of range, {flaw}"
        )
    return EmulatorCheck(True, f"on {launch.problem.shape}, {run.comparison.detail}, with no race")


def _under_a_wild_routing(plan: Plan, ptx: str) -> str | None:
    """What goes wrong with rows in two warps' worth of groups, and offsets that fall, are negative or pass M."""
    small = aligned_alike(plan.problem, 1, 1, 8 * CHUNK // plan.input_bits)
    small = msgspec.structs.replace(small, m=_WILD_ROWS, groups=_MANY_GROUPS, routing=BALANCED)
    offsets = np.zeros(_MANY_GROUPS, np.int32)
    offsets[[1, 2, 31, 32, 33, 34]] = 3, -1, 6, 4, 9, 2**31 - 1
    indices = {"offsets": offsets}
    if small.gather:
        indices["gather"] = random_indices(small, 0)["gather"].reshape(-1)
        indices["gather"][[1, 7]] = -1, small.tensor("a").outer.size
    run = emulate(
        ptx, replace(plan, problem=small).launch(1), strict=True, inputs=indices, launches=1, probe=False
    )
    if run.faults or run.comparison is None:
        return "; ".join(map(str, run.faults))
    return None if run.ok else run.comparison.detail


def _sums_show(plan: Plan) -> bool:
    """Whether the error model knows the sums, and nothing but a cast lies between them and the output."""
    problem = plan.problem
    unscaled = msgspec.structs.replace(problem, scales="none") if problem.scales == "block" else problem
    return unscaled.epilogue.is_identity and problem.out not in FP8 and not plan.config.stream_k


def _sums_as_promised(plan: Plan, operands: Operands, output: Array) -> bool:
    """A promotion that never fires, or a lost step, can be within float64's tolerance, but changes a sample's bits."""
    problem, block = plan.problem, plan.problem.scales == "block" or plan.problem.scale_format
    every, columns = (np.arange(extent - 1, -1, -_SAMPLE_STEP) for extent in (problem.rows, problem.n))
    if problem.groups:
        copies = groups_of(every, operands["offsets"], problem.m)
    else:
        copies = np.full_like(every, problem.batch - 1)
    for copy in np.unique(copies).tolist():
        a, b, others = picked(problem, operands, copy, rows := every[copies == copy], columns)
        factors = (a, b.T, *((others["scale_a"][..., 0].T, others["scale_b"][:, 0].T) if block else ()))
        sums = Summation.of(plan).product(*(each.astype(np.float64) for each in factors))
        expected = TYPES[problem.out].encode(TYPES[problem.epilogue.work_type].round(sums))
        if not np.array_equal(expected, output.reshape(-1, problem.m, problem.n)[-1][np.ix_(rows, columns)]):
            return False
    return True


def small_launch(plan: Plan) -> Launch:
    """Each CTA takes three pieces of work or more, ragged in M, N and K: one to a CTA hides mistakes of phase.

    A workspace is shared by several clusters, and under stream-K one of them has a share in two tiles.
    """
    config, problem = plan.config, plan.problem
    clusters, blocks = _clusters_and_blocks(plan)
    if problem.batch > 1:
        blocks = ceil_div(blocks, _BATCH)
    down = 2 if blocks % 2 == 0 and config.a_rows is None else 1
    height, width = (tile * ctas for tile, ctas in zip(config.tile, config.cluster, strict=False))
    # In the last cluster, some CTAs get a ragged tile and others none at all.
    eighth = min(height // 8, 8)
    rows = config.a_rows or (height + 3 * eighth if down > 1 else height - 5 * eighth)
    columns = (blocks // down - 1) * width + max(config.tile[1] // 16 * 8, 8)
    m, n = (columns, rows) if config.swap else (rows, columns)
    if "block" in (problem.scales, problem.out_scales) and not (config.swap and config.a_rows):
        # Rounded down to the problem's alignment, it must still reach a second block of each half.
        n = max(n, _alignment_of_n(problem) + 2 * SCALE_BLOCK if problem.epilogue.gating else SCALE_BLOCK + 8)
        n = max(n, SCALE_BLOCK + CHUNK) if problem.out_scales == "block" else n
    k = _passes(plan) * config.split_k * plan.body_k - config.tile[2] + 8 * CHUNK // plan.input_bits
    if problem.groups:  # which bring blocks of their own along M
        n = min(n, 2 * SCALE_BLOCK + _alignment_of_n(problem) + (height if config.swap else width))
        return replace(plan, problem=_with_ragged_groups(plan, aligned_alike(problem, m, n, k))).launch(
            clusters
        )
    return replace(plan, problem=aligned_alike(problem, m, n, k)).launch(clusters)


def _with_ragged_groups(plan: Plan, small: Problem) -> Problem:
    """An empty group, one that ends inside a tile, another empty one, one of two blocks, and rows that none has."""
    most = plan.config.a_rows if not plan.config.swap else None
    counts = (0, 3, 0, most - 5 if most else plan.block_m + 2)
    routing = ",".join(map(str, counts))
    return msgspec.structs.replace(small, m=sum(counts) + 2, groups=len(counts), routing=routing)


def _alignment_of_n(problem: Problem) -> int:
    """Modulo which a gated N keeps the place of its half in a block of B's scales, and in a chunk of the output."""
    chunk = PACKED_BYTES if problem.weights else CHUNK // TYPES[problem.out].size
    return 2 * (SCALE_BLOCK if problem.scales == "block" else chunk)


def aligned_alike(problem: Problem, m: int, n: int, k: int) -> Problem:
    """About these extents, with rows as far from whole chunks as the problem's, so that the PTX is the same."""
    chunks = dict.fromkeys("MNK", 1)
    for tensor in problem.tensors.values():
        if tensor.leading_field:
            chunks[tensor.contiguous] = max(chunks[tensor.contiguous], 8 * CHUNK // tensor.dtype.bits)
    if problem.epilogue.gating:
        chunks["N"] = max(chunks["N"], _alignment_of_n(problem))
    if problem.scale_format and problem.scale_layout == "row":
        chunks["K"] = problem.scale_format.atom_k
    if chunks["M"] == 1:
        m = max(m - 3, 1)
    extents = [
        small - (small - real) % chunk if small >= chunk else (real - 1) % chunk + 1
        for small, real, chunk in zip(
            (m, n, k), (problem.m, problem.n, problem.k), chunks.values(), strict=True
        )
    ]
    small = problem.resized(*extents)
    # Padding may be vast, and whole lines of it show nothing more.
    leading = {
        tensor.leading_field: tensor.leading - spare
        for tensor in small.tensors.values()
        if tensor.leading_field and (spare := max(tensor.leading - tensor.inner.size - 1, 0) // _LINE * _LINE)
    }
    return msgspec.structs.replace(small, batch=min(problem.batch, _BATCH), **leading)


def _clusters_and_blocks(plan: Plan) -> tuple[int, int]:
    """The clusters to launch, and the blocks of tiles for them to share. Large blocks are kept few."""
    if plan.config.stream_k:
        return 3, 8 if plan.cluster_size == 1 and prod(plan.config.tile[:2]) < _LARGE_BLOCK else 5
    clusters = 2 if plan.uses_workspace else 1
    if plan.workspace_splits >= _MANY_SPLITS:  # one block is then several units for each team
        return clusters, 1
    if plan.teams > 1:
        return clusters, 6
    return clusters, 4 if plan.cluster_size * plan.config.split_k == 1 else 3


def _passes(plan: Plan) -> int:
    """Enough to wrap the ring and span two promotions and a tail, and to start each tile in another slot."""
    config, promote_k = plan.config, plan.config.promote_k or 0
    if plan.problem.scales == "block":
        promote_k = SCALE_BLOCK  # so that the scales change
    promote_k = max(promote_k, (plan.problem.group_size or 0) // 2)
    splits = 2 if config.stream_k else config.split_k
    # A split is short, but the ring still wraps from one to the next.
    steps = ceil_div(config.stages, min(splits, 4))
    promotions = 2 if splits == 1 or 2 * promote_k * splits <= _SPLIT_DEPTH else 1
    passes = max(ceil_div(steps, config.unroll), promotions * promote_k // plan.body_k) + 1
    if config.stream_k:
        passes = max(passes, ceil_div(3 * plan.least_stream_passes, 2))
    if plan.ring_holds_output:
        # The last copy then goes to the first stage, where the epilogue's buffers lie and would meet it.
        more = range(passes, passes + config.stages)
        return next((each for each in more if (each * config.unroll - 2) % config.stages == 0), passes)
    return passes + (passes * config.unroll % config.stages == 0)
