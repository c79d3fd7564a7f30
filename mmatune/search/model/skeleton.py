"""The work that our kernels share, whatever the family: tiles, splits, traffic to DRAM, and the epilogue."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from mmatune.arithmetic import ceil_div
from mmatune.isa.gpus import Gpu
from mmatune.isa.instructions import WARP
from mmatune.plan import Plan
from mmatune.problem import Problem
from mmatune.search.model.work import SCHEDULERS, Number, readings

SIGNAL_TRIPS = 2  # the fence after a split's writes, and its atomic
OUTER_PROMOTION = 20  # instructions that leave the loop and enter it again, beside the adds
_STREAM_K_INSTRUCTIONS = 50  # more in its scheduler
_SECOND_CTA_INSTRUCTIONS = 100  # of set-up
_PIECES_INSTRUCTIONS = 1.5  # more for each element of an output that is not aligned
_EXCHANGE_INSTRUCTIONS = 3  # for each value that changes lanes under a gated activation
# A curve takes an exponential and a reciprocal. A scheduler's special function unit spends 8 clocks on each, which
# are 4 of a warp's instructions.
_CURVE_SLOTS = 8
_SCALE_INSTRUCTIONS = 12  # that make and store an output scale, once its maximum is known
_BARRIER_INSTRUCTIONS = 15  # that a warp could have issued meanwhile
_PIECES_WASTE = 1.25  # the sectors at the ends of its rows are written in parts
# As instructions that take as long: the offsets' way from DRAM and each 32 groups' sums, and finding a tile's group.
_TABLE, _TABLE_CHUNK, _FIND, _BISECTION = 300, 90, 60, 20
# L2's bytes a clock over the H100's: as fitted to Triton's timings, and otherwise an estimate for each SM.
_L2_SPEED = {"sm_90a": 1.0, "sm_80": 0.6, "sm_100a": 1.0, "sm_103a": 1.0}
_L2_SPEED_OF_AN_SM = 0.003


class Share(NamedTuple):
    """What falls to the busiest CTA. `writes` and `reads` count tiles of sums in the workspace."""

    tiles: int
    steps: float
    writes: int
    reads: int
    streamed_units: int = 0


def share_of(plan: Plan, clusters: int) -> Share:
    if not plan.config.stream_k:
        waves, splits = plan.waves, plan.workspace_splits
        # The last split to arrive reads them all. Over many waves that evens out.
        writes, reads = (waves, waves - 1 + splits) if splits > 1 else (0, 0)
        return Share(waves, plan.k_steps, writes, reads)
    passes, (waves, left) = plan.passes, divmod(plan.units, clusters)
    each = plan.stream_share(clusters)
    if not left or each == passes:
        return Share(waves + bool(left), plan.k_steps, 0, 0)
    straddles = left > 1 and passes % each > 0
    pieces = 1 + straddles
    steps = (waves * passes + each) * plan.config.unroll / (waves + pieces)
    return Share(waves + pieces, steps, pieces, ceil_div(passes, each) + straddles, left)


@lru_cache(maxsize=32)
def card(gpu: Gpu) -> Mapping[str, Number]:
    """The fields of `Work` that describe the card."""
    return {
        "clock_mhz": gpu.clock_mhz,
        "dram_bytes_per_us": gpu.dram_bytes_per_s / 1e6,
        "l2_capacity": gpu.l2_bytes,
        "l2_speed": _L2_SPEED.get(gpu.arch, gpu.sm_count * _L2_SPEED_OF_AN_SM),
    }


class _Totals(NamedTuple):
    """For the whole batch. The padding of rows is neither read nor written."""

    nbytes: dict[str, float]
    input_bytes: float
    written_bytes: float
    peak_us: float


@lru_cache(maxsize=256)
def _totals(problem: Problem, gpu: Gpu) -> _Totals:
    nbytes: dict[str, float] = {name: tensor.unpadded_bytes for name, tensor in problem.tensors.items()}
    peak_us = 1e6 * problem.flops / gpu.peak_for(problem.a, problem.acc)
    read, written = (sum(map(nbytes.__getitem__, names)) for names in (problem.inputs, problem.outputs))
    return _Totals(nbytes, read, written, peak_us)


def traffic(plan: Plan, clusters: int, rows: float, columns: float, streamed_units: int) -> dict[str, Number]:
    """The fields of `Work` for the whole problem. `rows` and `columns` count one product's blocks of tiles.

    The groups that have rows are taken for a batch of equal products.
    """
    config, (first, second), repacked = plan.config, plan.tensors, plan.repacked
    busy = plan.problem.busy_groups
    batch = plan.problem.batch * busy
    rows, columns = (rows, columns / busy) if config.swap else (rows / busy, columns)
    nbytes, input_bytes, written_bytes, peak_us = _totals(plan.problem, plan.gpu)
    a, b = nbytes[first] / batch, nbytes[second] / batch
    at_once = max(clusters / plan.workspace_splits, 1)
    if config.raster == "m":
        a_readings, b_readings = readings(rows, columns, config.group, at_once)
    else:
        b_readings, a_readings = readings(columns, rows, config.group, at_once)
    again, evicted, footprint = [a * (a_readings - 1), b * (b_readings - 1)], 0.0, a + b
    if config.l2_hint in (first, second):
        hinted = "ab".index(config.l2_hint) ^ config.swap
        if (columns, rows)[hinted] == 1:  # each byte is read once, and then makes room for the other input
            footprint = (b, a)[hinted]
        else:
            evicted, again[hinted] = again[hinted], 0.0
    copied = sum(nbytes[each.tensor] / plan.problem.tensor(each.tensor).used for each in repacked)
    return {
        "input_bytes": input_bytes,
        "written_bytes": written_bytes,
        "peak_us": peak_us,
        "reread_bytes": batch * sum(again),
        "footprint_bytes": footprint,
        "evicted_bytes": batch * evicted,
        "scattered_bytes": streamed_units
        * ((a / rows if columns > 1 else 0) + (b / columns if rows > 1 else 0)),
        "scattered_footprint": a / b_readings + b / a_readings,
        "repacks": bool(repacked),
        "repacked_bytes": copied,
        "repacked_share": sum(nbytes[each.tensor] for each in repacked) / copied if repacked else 1.0,
    }


def set_up_instructions(stream_k: bool, ctas: int, groups: int | None = None) -> int:
    """Beyond those of a plain kernel, for an SM that holds this many CTAs."""
    table = _TABLE + _TABLE_CHUNK * ceil_div(groups, WARP) if groups else 0
    return (_STREAM_K_INSTRUCTIONS if stream_k else 0) + _SECOND_CTA_INSTRUCTIONS * (ctas - 1) + table


def extents(plan: Plan) -> tuple[int, int]:
    """The rows and columns of one product's sums, or of an average group's."""
    problem = plan.problem
    m = ceil_div(problem.rows, problem.busy_groups) if problem.groups else problem.m
    return (problem.n, m) if plan.config.swap else (m, problem.n)


def sums_per_thread(plan: Plan) -> int:
    return plan.part[0] * plan.part[1] // plan.member_threads


def add_instructions(plan: Plan) -> int:
    """That promote one sum. A packed f16 has to be widened first."""
    return 2 if plan.problem.acc == "f16" else 1


def scale_instructions(plan: Plan) -> float:
    """That load the block scales from global memory and multiply them, in one K step of one warp."""
    config = plan.config
    if plan.problem.scales != "block" or config.promote_k is None:
        return 0.0
    own_rows = plan.repeats[0] * plan.band_rows[1] // 8
    return (20 + 3 * own_rows) * config.tile[2] / config.promote_k


def _fused_instructions(plan: Plan, queueing: float) -> float:
    """For each sum."""
    epilogue, sums = plan.problem.epilogue, max(plan.sums_per_output)
    if epilogue.is_identity:
        return 0
    vectors = 2 if epilogue.scales == "row" else int(epilogue.bias or epilogue.global_scale)
    for_output = float(epilogue.activation.instructions if epilogue.activation else 0)
    if epilogue.gating:
        for_output += _EXCHANGE_INSTRUCTIONS * plan.sums_per_output[0]
    if epilogue.activation and epilogue.activation.is_curved:
        for_output = max(for_output, _CURVE_SLOTS * ceil_div(plan.team_warps, SCHEDULERS) / queueing)
    for_output += {"none": 0, "tensor": 1, "block": 2}[epilogue.out_scales] + epilogue.routing_weights
    return 1 + vectors + (3 if epilogue.beta else 0) + for_output / sums


def _maxima_instructions(plan: Plan) -> float:
    """Of a thread in a tile, from its own maxima to the output's scales."""
    if not (maxima := plan.maxima):
        return 0
    shuffles, others = (WARP // maxima.groups).bit_length() - 1, maxima.sharers - 1
    each = 2 * shuffles + others * (1 + 1 / maxima.vector) + _SCALE_INSTRUCTIONS
    return maxima.count * each + (2 * _BARRIER_INSTRUCTIONS if others else 0)


def epilogue(
    plan: Plan, store_instructions: float, owned: float = 1.0, queueing: float = 1.0
) -> dict[str, Number]:
    """The fields of `Work` for a tile's way from sums to output, of which this CTA stores the `owned` share.

    `store_instructions` are those for each output of a plain, aligned product. Each takes `queueing` issue slots.
    """
    problem, (tile_m, tile_n, _), (rows, columns) = plan.problem, plan.config.tile, extents(plan)
    sums = max(plan.sums_per_output)
    output_bytes = min(tile_m, rows) * min(tile_n, columns) * plan.output_size * owned / sums
    each = store_instructions if plan.output_aligned else store_instructions + _PIECES_INSTRUCTIONS
    each = (each / sums + _fused_instructions(plan, queueing)) * queueing
    finding = _FIND + _BISECTION * problem.groups.bit_length() if problem.groups else 0
    loads_addend = bool(problem.beta) and not plan.addend_stages
    return {
        "output_bytes": output_bytes,
        "store_instructions": each * sums_per_thread(plan) * owned
        + _maxima_instructions(plan) * queueing
        + finding,
        "store_waste": 1.0 if plan.output_aligned else _PIECES_WASTE,
        "addend_bytes": output_bytes if loads_addend else 0.0,
        "epilogue_trips": loads_addend
        or problem.bias
        or problem.global_scale
        or problem.routing_weights
        or problem.scales in ("tensor", "row")
        or problem.out_scales == "tensor",
    }


def queueing(warps: int) -> float:
    """One warp's epilogue takes three quarters of its scheduler's slots, so several on one wait for each other."""
    return max(warps * 0.75 / SCHEDULERS, 1)
