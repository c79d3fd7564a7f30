"""The work of one of our wgmma kernels."""

from mmatune.arithmetic import ceil_div
from mmatune.isa.families.wgmma import WARPGROUP_WARPS, WGMMA_K_BYTES, WGMMA_M
from mmatune.isa.types import TYPES
from mmatune.plan import WgmmaPlan
from mmatune.search.model import skeleton
from mmatune.search.model.families.wgmma_loop import stages_in_use, step_counts
from mmatune.search.model.work import Work
from mmatune.verify.sass import MainLoop

_WARP_ROWS = WGMMA_M // WARPGROUP_WARPS
_CLUSTER_SIGNAL_TRIPS = 3  # the local write, then the ready and free barriers


def describe(plan: WgmmaPlan, sass: MainLoop | None = None) -> Work:
    config, gpu = plan.config, plan.gpu
    tile_m, tile_n, tile_k = config.tile
    (rows, columns), (bands, across), team = plan.extents, plan.repeats, plan.team
    clusters, cluster_size = plan.clusters, plan.cluster_size
    share, counts, staging = skeleton.share_of(plan, clusters), step_counts(plan, sass), plan.staging
    beside = min(ceil_div(clusters, gpu.resident_clusters(cluster_size)), config.ctas_per_sm)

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
    partial_bytes = min(tile_m, ceil_div(rows, _WARP_ROWS) * _WARP_ROWS) * tile_n * TYPES[plan.sum_type].size
    cluster_sums = share.tiles if splits > 1 else 0
    # A transposed tile is stored one element at a time, unless stmatrix can turn it.
    store_instructions = 2 if config.swap and plan.output_size == 4 else 1

    set_up = skeleton.set_up_instructions(config.stream_k, config.ctas_per_sm)
    return Work(
        **skeleton.card(gpu),
        **skeleton.traffic(plan, clusters, unit_rows, unit_columns, share.streamed_units),
        **skeleton.epilogue(plan, store_instructions, owned),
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
        store_rounds=rounds,
        waited_share=max(rounds - staging.buffers, 0) / rounds if plan.output_aligned else 1.0,
        turns=plan.teams,
        spilled_registers=counts.spills,
        peers=plan.multicast - 1,
        clustered=cluster_size > 1,
        cold_descriptors=0 if config.prefetch else 2,  # the inputs' together, and later the output's
        cold_instructions=counts.code + set_up,
        # ptxas gives a release across the cluster the same device-wide fence as the workspace's.
        workspace_trips=share.writes * skeleton.SIGNAL_TRIPS + share.reads * bands + cluster_sums,
        workspace_bytes=(share.writes + share.reads) * partial_bytes * beside,
        cluster_trips=cluster_sums * (_CLUSTER_SIGNAL_TRIPS + ceil_div(slabs, splits) * splits),
        cluster_bytes=cluster_sums * partial_bytes * owned * splits * beside,
    )
