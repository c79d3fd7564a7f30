"""The work that the kernels fed by TMA share: their loads, splits and epilogue."""

from mmatune.arithmetic import ceil_div
from mmatune.isa.types import TYPES
from mmatune.plan import TmaPlan
from mmatune.search.model import skeleton
from mmatune.search.model.work import LINE_BYTES, Number

_WARP_ROWS = 16
_CLUSTER_TRIPS = 2  # word that the rings are drained, and then the sums
_PIECE_INSTRUCTIONS = 35  # that find a piece's place in the output
_SECTOR_BYTES = 32
_GATHER_LINES = 2  # that a row costs when cp.async brings it


def fields(plan: TmaPlan, loop_instructions: float) -> dict[str, Number]:
    """All of `Work` but the products of a step. `loop_instructions` is the size of the main loop's code."""
    config, gpu, (tile_m, tile_n, _) = plan.config, plan.gpu, plan.config.tile
    clusters, cluster_size, splits = plan.clusters, plan.cluster_size, plan.cluster_splits
    share, rows = skeleton.share_of(plan, clusters), skeleton.extents(plan)[0]
    beside = min(ceil_div(clusters, gpu.resident_clusters(cluster_size)), config.ctas_per_sm)

    # TMA spends its time on rows that are out of range too, but they are not read from L2.
    a, b = plan.a, plan.b
    l2_bytes = sum(
        each.nbytes / each.rows * held for each, held in zip((a, b), _rows_read(plan), strict=True)
    )
    scale_bytes = sum(each.nbytes for each in plan.microscales)
    load_bytes = a.nbytes + b.nbytes + scale_bytes
    lines = sum(
        each.nbytes / each.width * (1 if tensor in plan.mapped else _GATHER_LINES)
        for tensor, each in zip(plan.tensors, (a, b), strict=True)
    )

    for each in plan.microscales:  # a request for each row's words, or for every eight that are tiled
        if not each.by_tma:
            lines += each.rows * (each.atoms / 8 if plan.problem.scale_layout == "tiled" else 1)

    # The addend's stages are spread over the steps of K.
    more_bytes = tile_m * tile_n * plan.output_size / share.steps if plan.addend_stages else 0.0
    more_bytes += plan.weight_scales.nbytes if plan.weight_scales else 0
    partial_bytes = min(tile_m, ceil_div(rows, _WARP_ROWS) * _WARP_ROWS) * tile_n * TYPES[plan.sum_type].size
    cluster_sums = share.tiles if splits > 1 else 0
    set_up = skeleton.set_up_instructions(config.stream_k, config.ctas_per_sm, plan.problem.groups)
    return {
        **skeleton.card(gpu),
        **skeleton.traffic(plan, clusters, *plan.blocks, share.streamed_units),
        **_epilogue(plan),
        "busy_sms": clusters * cluster_size / beside,
        "tiles": share.tiles * beside,
        "rounds": share.tiles,
        "steps": share.steps,
        "load_bytes": load_bytes + more_bytes,
        "load_lines": lines + (more_bytes + scale_bytes) / LINE_BYTES,
        "l2_share": (l2_bytes / plan.multicast + scale_bytes) / load_bytes,
        "refills": splits > 1,  # the ring has held the sums
        "peers": plan.multicast - 1,
        "clustered": cluster_size > 1,
        "cold_descriptors": 0 if config.prefetch else 2,  # the inputs' together, and later the output's
        "cold_instructions": loop_instructions + set_up,
        "workspace_trips": share.writes * skeleton.SIGNAL_TRIPS + share.reads * plan.repeats[0],
        "workspace_bytes": (share.writes + share.reads) * partial_bytes * beside,
        "cluster_trips": cluster_sums * _CLUSTER_TRIPS,
        "cluster_bytes": cluster_sums
        * partial_bytes
        * (splits - 1 if plan.maxima else 1 - 1 / splits)
        * beside,
    }


def _rows_read(plan: TmaPlan) -> list[float]:
    """Of A and of B, by a block of tiles. Past a group's end, TMA reads the next groups' rows."""
    problem, (along_m, along_n) = plan.problem, plan.blocks[:: -1 if plan.config.swap else 1]
    m = min(plan.block_m, problem.m) if problem.groups and not problem.gather else problem.rows / along_m
    return [m, problem.n / along_n][:: -1 if plan.config.swap else 1]


def _epilogue(plan: TmaPlan) -> dict[str, Number]:
    fields = _from_registers(plan) if plan.stores_from_registers else _through_shared(plan)
    if plan.problem.beta and not plan.addend_stages and plan.cluster_splits == 1:
        fields["epilogue_trips"] = len(plan.staging.slabs)  # each waits for its own loads of the addend
    return fields


def _through_shared(plan: TmaPlan) -> dict[str, Number]:
    rounds = len(plan.staging.rounds)
    # A transposed tile is stored one element at a time, unless stmatrix can turn it.
    singly = plan.config.swap and plan.output_size == 4
    fields = skeleton.epilogue(plan, 2 if singly else 1.5 if plan.output_size == 1 else 1)
    waited = max(rounds - plan.staging.buffers, 0) / rounds if plan.stores_by_tma else 1.0
    return fields | {"store_rounds": rounds, "waited_share": waited}


def _from_registers(plan: TmaPlan) -> dict[str, Number]:
    each, owned, rounds = 1.5 if plan.stores_pairs else 3.0, 1.0, 1
    splits = plan.cluster_splits
    is_dealt = splits > 1 and not plan.maxima
    if is_dealt:
        pieces = plan.pieces
        down = min(pieces.down, ceil_div(skeleton.extents(plan)[0], _WARP_ROWS))
        owned = ceil_div(down * pieces.across, splits) / (down * pieces.across)
        rounds = ceil_div(down * pieces.across, splits * plan.team_warps)
        each += 1.25 * splits + _PIECE_INSTRUCTIONS / (pieces.columns / 2)
    fields = skeleton.epilogue(plan, each, owned)
    if splits > 1 and not is_dealt:  # the first split loads and adds the others' sums
        fields["store_instructions"] += 1.25 * (splits - 1) * skeleton.sums_per_thread(plan)
    if is_dealt:  # a warp takes its pieces one after another, once it has sent its own
        fields["store_instructions"] *= (
            rounds * (pieces.columns / 2) / (owned * skeleton.sums_per_thread(plan))
        )
        fields["store_instructions"] += skeleton.sums_per_thread(plan)
        fields["epilogue_trips"] *= rounds
    # An instruction writes eight neighbours, or four from unaligned rows, and L2 is charged for whole sectors.
    together = 8 if plan.output_aligned or plan.config.swap else 4
    waste = max(_SECTOR_BYTES / (together * plan.output_size), fields["store_waste"])
    return fields | {"store_rounds": 0, "waited_share": 1.0, "store_waste": waste}
