"""The formula. Work and constants may be floats or arrays, so what is fitted is what predicts."""

from typing import NamedTuple

from mmatune.search.model.constants import Constants
from mmatune.search.model.work import Number, Work, larger, smaller

_KEPT_OF_A_COPY = 0.5  # of the room in L2; the input that is being read takes the rest


class Step(NamedTuple):
    """Clocks of one K step of one CTA."""

    tensor: Number
    smem: Number
    load: Number
    l2: Number
    issue: Number
    latency: Number  # of one load
    gap: Number  # for which a stream has no product in flight
    chain: Number  # one stream's products and its gap
    used: Number  # of the SM's resources, which no other CTA can have
    alone: Number  # that it takes with the SM to itself


class Timeline(NamedTuple):
    time_us: Number
    step: Step
    epilogue: Number  # clocks of one tile's
    exposed: Number  # those of them that no main loop of the same CTA hides
    send: Number  # clocks that one tile's stores take
    dram_bytes: Number
    dram_us: Number
    reduction_us: Number
    start_us: Number
    repack_us: Number
    sustained_mhz: Number


def evaluate(w: Work, c: Constants) -> Timeline:
    room = c.l2_kept_share * w.l2_capacity
    # What L2 keeps of a packed copy goes neither to DRAM nor back. Every byte is still read from there once.
    kept = smaller(w.repacked_bytes, room) * _KEPT_OF_A_COPY
    read_bytes = (1 - w.warm_inputs) * (
        w.input_bytes
        - kept * w.repacked_share
        + w.evicted_bytes
        + w.reread_bytes * larger(1 - room / w.footprint_bytes, 0)
        + w.scattered_bytes * larger(1 - room / w.scattered_footprint, 0)
    )
    l2_bytes = w.busy_sms * w.tiles * w.steps * w.load_bytes * w.l2_share
    step = _step(w, c, missed=smaller(read_bytes / l2_bytes, 1))
    fill = step.latency + step.load

    send = w.output_bytes * w.store_waste / c.store_rate
    waited = send * w.waited_share
    main = w.steps * step.alone
    write = larger(w.output_bytes / c.smem_read_rate, w.store_instructions * c.instruction_latency)
    fetch = w.epilogue_trips * step.latency + w.addend_bytes / c.load_rate
    epilogue = c.tile_clocks + w.store_rounds * c.store_round_clocks + write + waited + fetch
    exposed = larger(epilogue - (w.turns - 1 + w.hides_epilogue) * main, 0) / w.turns
    # Where it has warps of its own, the last tile's epilogue holds up no main loop, and ends the kernel whole.
    trailing = exposed * (w.hides_epilogue > 0)
    held_up = exposed + w.handover_clocks - (trailing + w.handover_clocks) / w.rounds
    used = w.steps * step.used
    idle = main - used + held_up + (w.turns - 1) * c.mma_latency + w.refills * fill
    # A hidden epilogue is not free: its writes compete with the reads of the main loop that hides it.
    beside = w.tiles / w.rounds
    hidden = smaller(w.turns * beside - 1 + (w.hides_epilogue > 0), 1)
    stolen = hidden * beside * w.output_bytes / c.smem_write_rate
    # CTAs that share an SM queue for its resources, and fill each other's idle time.
    round_ = used + stolen + _blend(c.overlap_sharpness, (beside - 1) * used, idle)
    # They start together, so they also end together: the last of their epilogues have nothing to hide under.
    last = (1 - 1 / beside) * (exposed - trailing)
    # The clock falls as a product goes on, to what the power limit sustains.
    sustained_mhz = w.clock_mhz * c.clock_share / (1 + c.throttle * w.peak_us / (w.peak_us + c.throttle_us))
    busy_us = (w.rounds * _blend(c.sharpness, round_, beside * send) + last) / sustained_mhz

    written_bytes = (1 - w.warm_output) * w.written_bytes
    dram_bytes = read_bytes + written_bytes
    dram_rate = w.dram_bytes_per_us * c.dram_share
    ramp_us = c.dram_ramp_us * dram_bytes / (dram_bytes + c.dram_ramp_bytes)
    dram_us = ramp_us + (read_bytes + written_bytes / c.dram_write_share) / dram_rate
    repack_us = w.repacks * c.repack_gap_us + (2 * w.repacked_bytes - kept) / dram_rate
    reduction_us = (
        w.workspace_trips * c.workspace_trip_clocks
        + w.workspace_bytes / c.workspace_rate
        + w.cluster_trips * c.cluster_trip_clocks
        + w.cluster_bytes / c.cluster_rate
    ) / w.clock_mhz
    # Nothing hides the first loads, or the last tile's epilogue and stores.
    cold = w.cold_descriptors * c.dram_latency + w.cold_instructions * c.fetch_clocks
    ends = cold + (1 - w.refills) * fill + epilogue - exposed + trailing + send - waited
    start_us = c.launch_us + w.clustered * c.cluster_launch_us + ends / w.clock_mhz
    time_us = repack_us + start_us + _blend(c.dram_sharpness, busy_us, dram_us) + reduction_us
    return Timeline(
        time_us, step, epilogue, exposed, send, dram_bytes, dram_us, reduction_us, start_us, repack_us, sustained_mhz
    )  # fmt: skip


def _step(w: Work, c: Constants, missed: Number) -> Step:
    """`missed` is the share of the reads from L2 that go on to DRAM."""
    tensor = w.async_clocks / c.async_share + w.sync_clocks / c.sync_share + w.native_clocks / c.native_share
    smem = w.read_bytes / c.smem_read_rate + w.load_bytes / c.smem_write_rate
    load = larger(w.load_bytes / c.load_rate, w.load_lines * c.line_clocks)
    l2 = (
        w.busy_sms
        * w.l2_share
        * larger(w.load_bytes, w.load_lines * c.l2_line_bytes)
        / (c.l2_rate * w.l2_speed)
    )
    spill = w.spilled_registers * c.spill_clocks
    issue = (w.instructions * c.issue_clocks + spill) * w.warps_per_scheduler
    # A stage waits for its slowest line, so a few misses delay many stages.
    latency = c.l2_latency + c.dram_latency * missed**0.5 + w.peers * c.peer_latency

    p = c.sharpness
    products, feed = _blend(p, tensor, smem) + c.step_clocks / w.streams, load**p + l2**p + issue**p
    own = products / w.streams
    gap = w.drains * c.mma_latency + w.stalled_instructions * c.instruction_latency + spill
    compute = own + _blend(c.overlap_sharpness, products - own, gap)
    used = (products**p + feed) ** (1 / p)
    alone = (compute**p + feed + ((latency + load) / w.lookahead) ** p) ** (1 / p)
    return Step(tensor, smem, load, l2, issue, latency, gap, own + gap, used, alone)


def _blend(p: Number, a: Number, b: Number) -> Number:
    return (a**p + b**p) ** (1 / p)
