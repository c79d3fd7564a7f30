"""The work of one of our wgmma kernels."""

from typing import NamedTuple

from mmatune.isa.instructions import WARPGROUP_WARPS, WGMMA_K_BYTES, WGMMA_M
from mmatune.isa.types import TYPES
from mmatune.plan import PARTIAL_SIZE, Plan, ceil_div
from mmatune.search.model.loop import stages_in_use, step_counts
from mmatune.search.model.work import Work, readings
from mmatune.verify.sass import MainLoop

_WARP_ROWS = WGMMA_M // WARPGROUP_WARPS
_SIGNAL_TRIPS = 2  # the fence after a split's writes, and its atomic
_CLUSTER_SIGNAL_TRIPS = 3  # the local write, then the ready and free barriers
_STREAM_K_INSTRUCTIONS = 200  # its scheduler divides several times


class _Share(NamedTuple):
    """What falls to the busiest CTA. `writes` and `reads` count tiles of sums in the workspace."""

    tiles: int
    steps: float
    writes: int
    reads: int
    streamed_units: int = 0


def describe(plan: Plan, sass: MainLoop | None = None) -> Work:
    config, gpu, problem = plan.config, plan.gpu, plan.problem
    tile_m, tile_n, tile_k = config.tile
    (rows, columns), (bands, across), team = plan.extents, plan.repeats, plan.team
    clusters, cluster_size = plan.clusters, plan.cluster_size
    share, counts, staging = _share(plan, clusters), step_counts(plan, sass), plan.staging
    beside = ceil_div(clusters * cluster_size, gpu.usable_sms(cluster_size))

    a_reads = team * bands * tile_k // config.instr[2]
    wgmmas, width = a_reads * across, config.instr[1]
    if config.a_from == "shared":  # fragments serve every instruction across a band
        a_reads = wgmmas
    # TMA spends its time on rows that are out of range too, but they are not read from L2.
    a, b = plan.a, plan.b
    unit_rows, unit_columns = ceil_div(plan.tiles[0], b.senders), ceil_div(plan.tiles[1], a.senders)
    l2_rows = (rows / unit_rows + columns / unit_columns) / plan.multicast
    load_bytes = a.nbytes + b.nbytes

    # A cluster's splits deal out the slabs of the output, and each adds every split's sums for its own.
    splits, rounds = plan.cluster_splits, len(staging.rounds)
    slabs = sum(map(len, staging.rounds))
    owned = ceil_div(team * slabs, splits) / (team * slabs)
    partial_bytes = min(tile_m, ceil_div(rows, _WARP_ROWS) * _WARP_ROWS) * tile_n * PARTIAL_SIZE
    cluster_sums = share.tiles * (splits > 1)
    out_size = TYPES[problem.out].size

    input_bytes = (rows + columns) * problem.k * a.size
    reread, evicted, footprint = _rereads(plan, clusters, unit_rows, unit_columns, share)
    workspace = share.writes * clusters * plan.multicast * partial_bytes
    return Work(
        clock_mhz=gpu.clock_mhz,
        dram_bytes_per_us=gpu.dram_bytes_per_s / 1e6,
        l2_capacity=gpu.l2_bytes,
        busy_sms=clusters * cluster_size / beside,
        tiles=share.tiles * beside,
        rounds=share.tiles,
        steps=share.steps,
        async_clocks=wgmmas * width * WGMMA_M * WGMMA_K_BYTES / gpu.flops_per_clock,
        sync_clocks=0.0,
        read_bytes=(a_reads * WGMMA_M + wgmmas * width) * WGMMA_K_BYTES,
        load_bytes=load_bytes,
        load_lines=load_bytes / a.width,
        l2_share=l2_rows / (a.rows + b.rows),
        lookahead=max(config.stages - stages_in_use(plan.loop), 1),
        streams=team,
        warps_per_scheduler=team,
        instructions=counts.instructions,
        stalled_instructions=counts.stalled,
        drains=counts.drains,
        output_bytes=min(tile_m, rows) * min(tile_n, columns) * out_size * owned,
        store_rounds=rounds,
        # A transposed f32 tile is stored one element at a time.
        store_instructions=plan.part_registers * owned * (2 if config.swap and out_size == 4 else 1),
        waited_share=max(rounds - staging.buffers, 0) / rounds,
        input_bytes=input_bytes,
        reread_bytes=reread + 2 * workspace,
        footprint_bytes=footprint + workspace,
        written_bytes=rows * columns * out_size,
        turns=plan.teams,
        spilled_registers=counts.spills,
        peers=plan.multicast - 1,
        clustered=cluster_size > 1,
        cold_descriptors=0 if config.prefetch else 2,  # the inputs' together, and later the output's
        cold_instructions=counts.code + _STREAM_K_INSTRUCTIONS * config.stream_k,
        evicted_bytes=evicted,
        workspace_trips=share.writes * _SIGNAL_TRIPS + share.reads * bands,
        workspace_bytes=(share.writes + share.reads) * partial_bytes * beside,
        cluster_trips=cluster_sums * (_CLUSTER_SIGNAL_TRIPS + ceil_div(slabs, splits) * splits),
        cluster_bytes=cluster_sums * partial_bytes * owned * splits * beside,
    )


def _share(plan: Plan, clusters: int) -> _Share:
    if not plan.config.stream_k:
        waves, splits = plan.waves, plan.workspace_splits
        # The last split to arrive reads them all. Over many waves that evens out.
        writes, reads = (waves, waves - 1 + splits) if splits > 1 else (0, 0)
        return _Share(waves, plan.k_steps, writes, reads)
    passes, (waves, left) = plan.passes, divmod(plan.units, clusters)
    each = min(max(ceil_div(left * passes, clusters), plan.least_stream_passes), passes)
    if not left or each == passes:
        return _Share(waves + bool(left), plan.k_steps, 0, 0)
    straddles = left > 1 and passes % each > 0
    pieces = 1 + straddles
    steps = (waves * passes + each) * plan.config.unroll / (waves + pieces)
    return _Share(waves + pieces, steps, pieces, ceil_div(passes, each) + straddles, left)


def _rereads(plan: Plan, clusters: int, rows: int, columns: int, share: _Share) -> tuple[float, float, float]:
    """Input bytes that are read again unless L2 keeps them, those that it will not keep, and its burden.

    `rows` and `columns` count the clusters' blocks of tiles.
    """
    config, depth = plan.config, plan.problem.k * plan.a.size
    a, b = plan.extents[0] * depth, plan.extents[1] * depth
    at_once = max(clusters / plan.workspace_splits, 1)
    if config.raster == "m":
        a_readings, b_readings = readings(rows, columns, config.group, at_once)
    else:
        b_readings, a_readings = readings(columns, rows, config.group, at_once)
    again = [a * (a_readings - 1), b * (b_readings - 1)]
    # Streamed tiles are at different places in K at any moment, so they share no loads.
    scattered = share.streamed_units * (a / rows * (columns > 1) + b / columns * (rows > 1))
    if config.l2_hint not in plan.tensors:
        return sum(again) + scattered, 0.0, a + b
    hinted = plan.tensors.index(config.l2_hint)
    if (columns, rows)[hinted] == 1:  # each byte is read once, and then makes room for the other input
        return sum(again) + scattered, 0.0, (b, a)[hinted]
    return again[1 - hinted] + scattered, again[hinted], a + b
