"""Sharing a search's budget over a workload. It depends on nothing that a run changes, so a rerun resumes.

Each shape gets a quarter of the mean, and the rest is shared in proportion to count times predicted time.
"""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from math import floor

from msgspec.structs import replace

from mmatune.isa.families import FAMILIES
from mmatune.isa.gpus import Gpu
from mmatune.isa.instructions import instructions
from mmatune.problem import Problem
from mmatune.records import Workload
from mmatune.runtime.footprint import touched_bytes
from mmatune.search.model import constants_for

FLOOR, CEILING = 0.25, 10  # of the mean budget


def roofline_us(problem: Problem, gpu: Gpu) -> float:
    """A launch, and the longer of the arithmetic and the traffic, at the cost model's usual rates."""
    constants = constants_for(gpu)
    share = constants.async_share if _is_asynchronous(gpu.arch) else constants.native_share
    arithmetic = problem.flops / (problem.peak_on(gpu) * share * constants.clock_share)
    traffic = touched_bytes(problem) / (gpu.dram_bytes_per_s * constants.dram_share)
    return float(constants.launch_us + 1e6 * max(arithmetic, traffic))


@cache
def _is_asynchronous(arch: str) -> bool:
    """Whether it has a family whose own instructions multiply what TMA brings, with no warp's loads between."""
    families = (FAMILIES[name] for name in {each.family for each in instructions(arch)})
    return any(each.pipeline == "TMA" and not each.issues for each in families)


def weights(workload: Workload, gpu: Gpu) -> list[float]:
    """Count times predicted time, scaled to a sum of 1.

    Each pass weighs as much as it has shapes. Nothing says how often each is run, and by time alone one
    pass over 4096 tokens would starve the passes over one token that a server runs far more often.
    """
    times = [roofline_us(shape.problem, gpu) for shape in workload.shapes]
    sums = [0.0] * len(times)
    for tokens in workload.passes:
        spent = [shape.count(tokens) * time for shape, time in zip(workload.shapes, times, strict=True)]
        scale = sum(map(bool, spent)) / sum(spent)
        sums = [so_far + each * scale for so_far, each in zip(sums, spent, strict=True)]
    total = sum(sums)
    return [each / total for each in sums]


def with_budgets(workload: Workload, gpu: Gpu, trials: int | None, seconds: float | None) -> Workload:
    """`trials` and `seconds` are the means for a shape."""
    shares, shapes = weights(workload, gpu), list(workload.shapes)
    if trials is not None:
        shapes = [replace(s, trials=part) for s, part in zip(shapes, _trials(trials, shares), strict=True)]
    if seconds is not None:
        parts = _parts(seconds, FLOOR * seconds, shares)
        shapes = [replace(s, seconds=part) for s, part in zip(shapes, parts, strict=True)]
    return replace(workload, shapes=tuple(shapes))


def _parts(mean: float, least: float, shares: Sequence[float]) -> list[float]:
    """The heaviest take theirs first, so that what the ceiling keeps from them goes to the rest."""
    order = sorted(range(len(shares)), key=shares.__getitem__)
    parts, spare = [least] * len(shares), (mean - least) * len(shares)
    for i, unserved in reversed(list(zip(order, accumulate(shares[i] for i in order), strict=True))):
        extra = min(spare * (shares[i] / unserved), CEILING * mean - least)
        parts[i] += extra
        spare -= extra
    return parts


def _trials(mean: int, shares: Sequence[float]) -> list[int]:
    """What rounding down leaves over goes to the largest remainders."""
    exact = _parts(mean, max(1, FLOOR * mean), shares)
    parts = list(map(floor, exact))
    for i in sorted(range(len(parts)), key=lambda i: parts[i] - exact[i])[: round(sum(exact)) - sum(parts)]:
        parts[i] += 1
    return parts
