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
_SECOND_CTA_INSTRUCTIONS = 100  # of set-up


class _Share(NamedTuple):
    """What falls to the busiest CTA. `writes` and `reads` count tiles of sums in the workspace."""

    tiles: int
    steps: float
    writes: int
    reads: int
    streamed_units: int = 0


class _Reuse(NamedTuple):
    """Bytes of the inputs, as in `Work`."""

    reread: float
    footprint: float
    evicted: float
    scattered: float
    scattered_footprint: float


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

    set_up = _STREAM_K_INSTRUCTIONS * config.stream_k + _SECOND_CTA_INSTRUCTIONS * (config.ctas_per_sm - 1)
    reuse = _reuse(plan, clusters, unit_rows, unit_columns, share.streamed_units)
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
        input_bytes=(rows + columns) * problem.k * a.size,
        reread_bytes=reuse.reread,
        footprint_bytes=reuse.footprint,
        written_bytes=rows * columns * out_size,
        turns=plan.teams,
        spilled_registers=counts.spills,
        peers=plan.multicast - 1,
        clustered=cluster_size > 1,
        cold_descriptors=0 if config.prefetch else 2,  # the inputs' together, and later the output's
        cold_instructions=counts.code + set_up,
        scattered_bytes=reuse.scattered,
        scattered_footprint=reuse.scattered_footprint,
        evicted_bytes=reuse.evicted,
        # ptxas gives a release across the cluster the same device-wide fence as the workspace's.
        workspace_trips=share.writes * _SIGNAL_TRIPS + share.reads * bands + cluster_sums,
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


def _reuse(plan: Plan, clusters: int, rows: int, columns: int, streamed_units: int) -> _Reuse:
    """`rows` and `columns` count the clusters' blocks of tiles."""
    config, depth = plan.config, plan.problem.k * plan.a.size
    a, b = plan.extents[0] * depth, plan.extents[1] * depth
    at_once = max(clusters / plan.workspace_splits, 1)
    if config.raster == "m":
        a_readings, b_readings = readings(rows, columns, config.group, at_once)
    else:
        b_readings, a_readings = readings(columns, rows, config.group, at_once)
    again, evicted, footprint = [a * (a_readings - 1), b * (b_readings - 1)], 0.0, a + b
    if config.l2_hint in plan.tensors:
        hinted = plan.tensors.index(config.l2_hint)
        if (columns, rows)[hinted] == 1:  # each byte is read once, and then makes room for the other input
            footprint = (b, a)[hinted]
        else:
            evicted, again[hinted] = again[hinted], 0.0
    scattered = streamed_units * (a / rows * (columns > 1) + b / columns * (rows > 1))
    return _Reuse(sum(again), footprint, evicted, scattered, a / b_readings + b / a_readings)
