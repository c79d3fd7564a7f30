"""Which term of the formula takes the most time, said for someone who writes kernels."""

from mmatune.search.model.formula import Timeline
from mmatune.search.model.work import Work


def name_bound(work: Work, timeline: Timeline) -> tuple[str, str]:
    """The bound's name, and one sentence with its numbers."""
    step = timeline.step
    # A resource is used by every tile of the SM; a delay is paid once for each round of them.
    shared, serial = work.tiles * work.steps, work.rounds * work.steps
    clocks = {
        "tensor cores": shared * step.tensor,
        "shared memory": shared * step.smem,
        "loads": shared * step.load,
        "L2": shared * step.l2,
        "issue": shared * step.issue,
        "latency": serial * (step.latency + step.load) / work.lookahead,
        "waits": serial * step.chain if step.gap > step.chain / 4 else 0.0,
        "epilogue": max(work.rounds * timeline.exposed, work.tiles * timeline.send),
        "DRAM": timeline.dram_us * timeline.sustained_mhz,
        "reduction": timeline.reduction_us * timeline.sustained_mhz,
        "repacking": timeline.repack_us * timeline.sustained_mhz,
        "launch": timeline.start_us * timeline.sustained_mhz,
    }
    bound = max(clocks, key=clocks.__getitem__)
    taken = f"{clocks[bound] / timeline.sustained_mhz:.1f} of the {timeline.time_us:.1f} us"
    return bound, f"{_cause(bound, work, timeline)}: {taken}."


def _cause(bound: str, w: Work, timeline: Timeline) -> str:
    step = timeline.step
    tensor = f"clocks to the tensor cores' {step.tensor:.0f}"
    match bound:
        case "tensor cores":
            steps = f"{w.tiles * w.steps:.0f} K steps of {step.tensor:.0f} clocks"
            return f"The tensor cores of {w.busy_sms:.0f} SMs each take {steps}"
        case "shared memory":
            return f"A K step reads {_kib(w.read_bytes)} of shared memory, in {step.smem:.0f} {tensor}"
        case "loads":
            rows = f"{w.load_lines:.0f} rows"
            return f"A K step loads {_kib(w.load_bytes)} as {rows}, in {step.load:.0f} {tensor}"
        case "L2":
            each = _kib(w.load_bytes * w.l2_share)
            return f"{w.busy_sms:.0f} SMs each read {each} a K step from L2, in {step.l2:.0f} {tensor}"
        case "issue":
            return f"A warp issues {w.instructions:.0f} instructions a K step, in {step.issue:.0f} {tensor}"
        case "latency":
            clocks = step.latency + step.load
            return f"A stage takes {clocks:.0f} clocks to arrive, with only {w.lookahead:.0f} on the way"
        case "waits":
            idle = "A warpgroup has no wgmma" if w.async_clocks else "A warp has no product"
            return f"{idle} in flight for {step.gap:.0f} clocks of every {step.chain:.0f}"
        case "epilogue":
            clocks, main = max(timeline.epilogue, timeline.send), w.steps * step.alone
            return f"Storing a tile takes {clocks:.0f} clocks to its main loop's {main:.0f}"
        case "DRAM":
            least = (w.input_bytes + w.written_bytes) / 1e6
            return f"DRAM moves {timeline.dram_bytes / 1e6:.1f} MB, where each byte once is {least:.1f} MB"
        case "reduction":
            return f"Adding the splits moves {_kib(w.workspace_bytes + w.cluster_bytes)} through one SM"
        case "repacking":
            return f"A launch ahead of the kernel copies {w.repacked_bytes / 1e6:.1f} MB of the inputs"
        case _:
            return "The launch, the first loads and the last stores overlap with nothing"


def _kib(nbytes: float) -> str:
    return f"{nbytes / 1024:.0f} KiB"
