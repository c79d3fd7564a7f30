"""Whether a rank's share of a layer holds whole blocks and groups of scales."""

from mmatune.workload.transformer import Linear


def cut(linear: Linear, block: tuple[int, int]) -> str | None:
    """What tensor parallelism cuts, in words. Each fused projection is shared out by itself."""
    block_n, block_k = block
    unit = f"groups of {block_k}" if block_n == 1 else f"scale blocks of {block_n}x{block_k}"
    if linear.splits_k and linear.k % block_k:
        return f"{linear.name} has K = {linear.k} on a rank, in {unit}"
    for projection in linear.projections:
        if projection.is_split and projection.n % block_n:
            share = f" for its {projection.role.rpartition('_')[2]}" if len(linear.projections) > 1 else ""
            return f"{linear.name} has N = {projection.n}{share} on a rank, in {unit}"
    return None


def fuses_within_a_block(linear: Linear, block: tuple[int, int]) -> bool:
    return any(projection.n % block[0] for projection in linear.projections[:-1])
