"""The analytic cost model. Its times are predictions, good for a shortlist and not for the last 5%.

A K step takes about as long as its slowest resource: the tensor cores, shared memory, the path from
L2, or the ring's latency. A tile adds its epilogue; a launch is waves of tiles, floored by DRAM.
"""

from dataclasses import dataclass

from mmatune.isa.instructions import WGMMA_K_BYTES, WGMMA_M
from mmatune.isa.types import TYPES
from mmatune.plan import Plan, ceil_div


@dataclass(frozen=True)
class Constants:
    """Clocks and bytes are one SM's unless the name says otherwise. docs/cost-model.md gives sources."""

    launch_us: float = 2.5
    clock_share: float = 0.93  # of the quoted clock: a large product is held back by power
    smem_bytes_per_clock: float = 128
    load_bytes_per_clock: float = 64
    box_row_clocks: float = 1.5  # the least that TMA spends on a row, however narrow
    all_l2_bytes_per_clock: float = 5800
    dram_share: float = 0.85
    l2_share: float = 0.6  # of L2's size that can be counted on to hold the inputs
    load_latency: float = 900
    step_overhead: float = 12
    wgmma_latency: float = 90
    store_bytes_per_clock: float = 48
    store_round_clocks: float = 60
    tile_overhead: float = 300
    sharpness: float = 10  # limits that are close slow each other: times combine as this p-norm


@dataclass(frozen=True)
class Estimate:
    """`bound` names the resource that takes the most time."""

    time_us: float
    bound: str


def predict(plan: Plan, c: Constants = Constants()) -> Estimate:
    step = _step_clocks(plan, c)
    tile = plan.k_steps * (_blend(list(step.values()), c) + c.step_overhead) + _epilogue_clocks(plan, c)
    fill = c.load_latency + step["L2"]
    busy_us = plan.waves * tile / (plan.gpu.clock_mhz * c.clock_share)
    dram_us = _dram_bytes(plan, c) / (plan.gpu.dram_bytes_per_s * c.dram_share) * 1e6
    fixed_us = c.launch_us + fill / plan.gpu.clock_mhz
    bounds = {max(step, key=step.__getitem__): busy_us, "DRAM": dram_us, "launch": fixed_us}
    return Estimate(fixed_us + _blend([busy_us, dram_us], c), max(bounds, key=bounds.__getitem__))


def _blend(times: list[float], c: Constants) -> float:
    return float(sum(time**c.sharpness for time in times) ** (1 / c.sharpness))


def _step_clocks(plan: Plan, c: Constants) -> dict[str, float]:
    config, (_, n, k) = plan.config, plan.config.instr
    wgmmas = plan.consumers * plan.repeats[0] * plan.repeats[1] * config.tile[2] // k
    tensor = wgmmas * n / 2
    smem = (wgmmas * (WGMMA_M + n) * WGMMA_K_BYTES + plan.stage_bytes) / c.smem_bytes_per_clock
    load = max(
        plan.stage_bytes / plan.a.width * max(plan.a.width / c.load_bytes_per_clock, c.box_row_clocks),
        plan.ctas * plan.stage_bytes / c.all_l2_bytes_per_clock,
    )
    clocks = {
        "tensor cores": tensor,
        "shared memory": smem,
        "L2": load,
        "latency": (c.load_latency + load) / (config.stages - 1),
    }
    if config.promote_k is not None:
        # A promoting warpgroup drains its wgmmas and adds; only the others can fill that gap.
        gap = (c.wgmma_latency + plan.accumulator_registers) * config.tile[2] / config.promote_k
        clocks["tensor cores"] += gap / plan.consumers**2
        clocks["promotion"] = tensor / plan.consumers + gap
    return clocks


def _epilogue_clocks(plan: Plan, c: Constants) -> float:
    """The tensor cores idle from a tile's last wgmma until its last round is in shared memory."""
    nbytes = plan.config.tile[0] * plan.config.tile[1] * TYPES[plan.problem.out].size
    rounds, buffers = len(plan.staging.rounds), plan.staging.buffers
    write, send = nbytes / c.smem_bytes_per_clock, nbytes / c.store_bytes_per_clock
    waited = send * max(rounds - buffers, 0) / rounds
    through = write + waited if buffers == 1 else max(write, waited)
    # Only the very last stores have no main loop to hide under.
    return c.tile_overhead + through + rounds * c.store_round_clocks + (send - waited) / plan.waves


def _dram_bytes(plan: Plan, c: Constants) -> float:
    problem, (rows, columns) = plan.problem, plan.tiles
    a, b = problem.nbytes("a"), problem.nbytes("b")
    read: float = a + b
    if read > c.l2_share * plan.gpu.l2_bytes:  # each wave then reads the strips under its block of tiles
        wave_rows = min(max(plan.group_rows, ceil_div(plan.ctas, columns)), rows)
        wave_columns = min(plan.ctas / wave_rows, columns)
        read = max(read, plan.waves * (a * wave_rows / rows + b * wave_columns / columns))
    return read + problem.nbytes("c")
