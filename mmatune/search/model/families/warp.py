"""The work of one of our mma or wmma kernels."""

from functools import cache
from math import gcd
from typing import NamedTuple

from mmatune.arithmetic import ceil_div
from mmatune.isa.gpus import Gpu
from mmatune.isa.instructions import WARP, is_emulated
from mmatune.isa.types import FP8, TYPES
from mmatune.isa.warp_tile import MATRIX_ROW, WarpTile
from mmatune.plan import FragmentPlan, WarpPlan
from mmatune.plan.sources import Input
from mmatune.plan.staging import STRIP_ROWS
from mmatune.plan.weights import unpack_instructions
from mmatune.search.model import skeleton
from mmatune.search.model.work import LINE_BYTES, SCHEDULERS, Work
from mmatune.verify.sass import MainLoop

# Instructions that ptxas makes of each operation. A test holds their sum to the SASS.
_STEP, _BACK_EDGE, _COPY, _SIZED_COPY, _SLICE = 22, 4, 3.5, 3, 2
_SCALE_COPY = 12
_LDMATRIX_BYTES = 512
_STORE, _WMMA_STORE = 1.5, 3.0  # for each sum, which in wmma passes through shared memory twice

_LEAST_CLOCKS = 3  # that an instruction holds a quarter of an SM's tensor cores
# Triton's timings on the A100 say that mma.sync hides this much better than wgmma does.
_BARRIER_DRAINS, _STALLED_SHARE = 0.3, 0.15
_COPY_LINES = 2  # a warp's cp.async costs as much as this many requests, however narrow it is
_SLICE_BYTES = 32  # of K, in the deepest instructions; ptxas orders shallower ones alike
_STRIP_ROUNDS = 0.5  # a strip has no fence, and only its own warp waits for it


class _Product(NamedTuple):
    """One instruction as the card runs it: clocks of a quarter of an SM at its peak, and instructions."""

    clocks: float
    instructions: float


@cache
def _product(gpu: Gpu, family: str, instr: tuple[int, int, int], a: str, acc: str) -> _Product:
    (m, n, k), bits = instr, TYPES[a].bits
    flops, rate = 2 * m * n * k, gpu.rate_for(a, acc) / SCHEDULERS
    if not is_emulated(gpu.arch, family, instr, a):
        natives = max(m * n // (16 * 8), 1) * (2 if (family, a) == ("wmma", "tf32") else 1)
        if (a, gpu.arch, m) == ("f64", "sm_90a", 8):  # only the shapes that Hopper added reach its peak
            rate /= 2
        return _Product(max(flops / rate, natives * _LEAST_CLOCKS), natives)
    if a in FP8:  # converted to f16, and the sums are added afterwards
        return _Product(flops / rate * 2, k // 16 + 4)
    if bits == 4:  # a subroutine unpacks both operands to 8 bits
        return _Product(flops / rate, 15 + (m + n) * k / 8)
    return _Product(4 * flops / rate, 90)  # f16 m8n8k4 is four products, by shuffles and FFMA


def step_instructions(plan: WarpPlan) -> float:
    """Of one warp in one K step, less a promotion outside the loop's body."""
    config, problem = plan.config, plan.problem
    product = _product(plan.gpu, config.family, config.instr, problem.a, problem.acc)
    count = _STEP + _BACK_EDGE / config.unroll + (0 if plan.is_wmma else plan.slices * _SLICE)
    count += plan.repeats[0] * plan.repeats[1] * plan.slices * product.instructions
    for tensor, tile, rows, block in zip(plan.tensors, (plan.a, plan.b), plan.part, plan.block, strict=True):
        copies, source = plan.copies(tensor), plan.source(tensor)
        count += _rounds(plan, tensor) * (_COPY + (_SIZED_COPY if source.ends_within(copies.nbytes) else 0))
        count += plan.slices * fragment_loads(plan, tile, rows, block)
    if problem.a in FP8 and is_emulated(plan.gpu.arch, config.family, config.instr, problem.a):
        count += plan.slices * plan.fragment_registers  # each register of a slice becomes two of f16
    if scales := plan.weight_scales:
        weights = plan.part[1] * config.tile[2] / WARP
        count += weights * unpack_instructions(problem, scales) + _SCALE_COPY * len(scales.sizes)
    if config.promote_k and config.promote_k <= plan.body_k:
        count += promotion_instructions(plan)
    return count


def _rounds(plan: WarpPlan, tensor: Input) -> int:
    copies = plan.copies(tensor)
    return copies.tile.slabs // copies.slabs * (copies.tile.strided // copies.rows)


def fragment_loads(plan: FragmentPlan, tile: WarpTile, rows: int, block: int) -> float:
    """For one slice. wmma loads each fragment by itself, and without ldmatrix a lane takes one element."""
    elements = rows * plan.config.instr[2]
    if plan.quad_pairs:
        return rows // block
    if tile.bits < plan.input_bits:  # a load has the codes of several slices
        return elements * tile.bits / 8 / min(_LDMATRIX_BYTES, rows * MATRIX_ROW)
    if not tile.by_ldmatrix or (plan.is_wmma and tile.bits == 32):
        return elements / WARP
    if plan.is_wmma and tile.bits < 16:  # ptxas works out each of these addresses afresh
        return 3 * rows // block
    return max(ceil_div(elements * tile.bits // 8, _LDMATRIX_BYTES), rows // block if plan.is_wmma else 0)


def promotion_instructions(plan: FragmentPlan) -> float:
    adds = skeleton.sums_per_thread(plan) * skeleton.add_instructions(plan)
    return adds * plan.config.tile[2] / (plan.config.promote_k or 1) + skeleton.scale_instructions(plan)


def _conflicts(tile: WarpTile) -> int:
    """Passes through the banks for each one needed. Slabs narrower than a load's rows share their banks."""
    return 1 if tile.padded else max(tile.unit // tile.width, 1)


def _lines(plan: WarpPlan, tensor: Input, present: float) -> float:
    """The requests that load an operand, of which the `present` share is inside the matrix.

    A warp takes `width` bytes from each row, and a stride may set them across two lines.
    """
    copies = plan.copies(tensor)
    tile = copies.tile
    alignment = gcd(plan.source(tensor).stride_bytes, tile.width)
    runs = tile.strided * tile.slabs * present * (1 + (tile.width - alignment) / LINE_BYTES)
    return max(runs, _rounds(plan, tensor) * copies.threads / WARP * _COPY_LINES)


def describe(plan: WarpPlan, sass: MainLoop | None = None) -> Work:
    config, gpu, problem, team = plan.config, plan.gpu, plan.problem, plan.team
    (tile_m, tile_n, tile_k), (rows, columns), ctas = config.tile, plan.tiles, plan.clusters
    share, beside = skeleton.share_of(plan, ctas), ceil_div(ctas, gpu.sm_count)
    # A warp keeps to one scheduler and its tensor core, so the fullest of the four sets the pace.
    per_scheduler = ceil_div(team * beside, SCHEDULERS) / beside
    product = _product(gpu, config.family, config.instr, problem.a, problem.acc)
    tensor_clocks = per_scheduler * plan.repeats[0] * plan.repeats[1] * plan.slices * product.clocks
    second_best = gpu.arch == "sm_90a" and problem.a != "f64"

    # One barrier is in each step, however far ptxas has unrolled the body. Subroutines are not in the SASS's loop.
    counted = sass.instructions / sass.barriers if sass and sass.barriers else step_instructions(plan)
    promoting = promotion_instructions(plan) if config.promote_k else 0.0
    outer = tile_k / config.promote_k if config.promote_k and config.promote_k > plan.body_k else 0.0
    outer_adds = promoting if outer else 0.0
    instructions = counted + outer_adds + outer * skeleton.OUTER_PROMOTION
    if problem.acc == "f64" and config.promote_k:  # the adds take their turn in the same units
        tensor_clocks *= 1 + 2 / config.promote_k

    row_bytes = tile_k * plan.input_bits / 8
    a_bytes, b_bytes = tile_m * row_bytes, tile_n * plan.code_bytes
    scale_bytes = plan.weight_scales.nbytes if plan.weight_scales else 0
    present = problem.rows / (rows * tile_m), problem.n / (columns * tile_n)
    partial_bytes = (
        min(tile_m, ceil_div(skeleton.extents(plan)[0], plan.part[0]) * plan.part[0])
        * tile_n
        * TYPES[plan.sum_type].size
    )
    strips = plan.part[0] // STRIP_ROWS * ceil_div(plan.output_part[1], plan.strip.columns)
    if plan.is_wmma:  # each fragment passes through shared memory too
        strips += plan.repeats[0] * plan.repeats[1]
    return Work(
        **skeleton.card(gpu),
        **skeleton.traffic(plan, ctas, rows, columns, share.streamed_units),
        **skeleton.epilogue(plan, _WMMA_STORE if plan.is_wmma else _STORE, queueing=skeleton.queueing(team)),
        busy_sms=ctas / beside,
        tiles=share.tiles * beside,
        rounds=share.tiles,
        steps=share.steps,
        async_clocks=0.0,
        sync_clocks=tensor_clocks if second_best else 0.0,
        native_clocks=0.0 if second_best else tensor_clocks,
        read_bytes=team
        * (
            row_bytes * plan.part[0] * _conflicts(plan.a)
            + plan.code_bytes * plan.part[1] * _conflicts(plan.b)
        ),
        load_bytes=a_bytes + b_bytes + scale_bytes,
        load_lines=_lines(plan, "a", present[0]) + _lines(plan, "b", present[1]) + scale_bytes / LINE_BYTES,
        l2_share=(a_bytes * present[0] + b_bytes * present[1]) / (a_bytes + b_bytes),
        # Copies are spread over a step, and are waited for one slice before another ends.
        lookahead=max(
            config.stages - 1 - max(1 / plan.slices, _SLICE_BYTES / row_bytes, (config.stages > 2) / 2), 0.5
        ),
        streams=1,  # the barrier keeps the warps together
        warps_per_scheduler=per_scheduler,
        instructions=instructions,
        stalled_instructions=instructions * _STALLED_SHARE + outer_adds,
        drains=_BARRIER_DRAINS * (1 + outer),
        store_rounds=strips * _STRIP_ROUNDS,
        waited_share=1.0,
        refills=1.0,
        spilled_registers=sass.spills / max(sass.barriers, 1) if sass else 0.0,
        cold_instructions=counted * config.unroll
        + skeleton.set_up_instructions(config.stream_k, beside, problem.groups),
        workspace_trips=share.writes * skeleton.SIGNAL_TRIPS + share.reads * ceil_div(plan.part[0], 32),
        workspace_bytes=(share.writes + share.reads) * partial_bytes * beside,
    )
