"""Winners beside their peers, timed afresh in one interleaved run."""

from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from mmatune.api.brief import Brief
from mmatune.api.finals import baselines_of, peers
from mmatune.api.machine import Machine
from mmatune.api.tuner import Tuner
from mmatune.errors import NoAnswerError
from mmatune.isa.gpus import Gpu
from mmatune.problem import Problem
from mmatune.records import Result, Trial
from mmatune.runtime.values import Failure
from mmatune.search.study import Budget
from mmatune.verify.accuracy import Summation, relative_error

_CUBLAS_PROMOTE_K = 128  # not documented; this is CUTLASS's default interval


def fair_brief(problem: Problem, gpu: Gpu) -> Brief:
    """An error budget that holds us to cuBLAS's accuracy, which for fp8 means promoting as often."""
    brief = Brief(problem, gpu)
    if problem.a not in ("e4m3", "e5m2"):
        return brief.feasible()
    summation = Summation(gpu.arch, "wgmma", problem.a, problem.b, problem.acc, _CUBLAS_PROMOTE_K)
    return Brief(problem, gpu, max_error=relative_error(summation, problem.k)).feasible()


def bench(
    tuner: Tuner, brief: Brief, budget: Budget, on_trial: Callable[[Trial], None] = lambda _: None
) -> Result:
    """Search, or resume the search, then race the winner alone against the peers."""
    tuner.machine.require_device("bench")
    assert tuner.card
    result, kernel = tuner.tune(brief, budget, cublas=False, on_trial=on_trial)
    final = tuner.card.final([kernel], baselines=peers(brief.problem))
    (timing,) = final.timings
    if isinstance(timing, Failure):
        raise NoAnswerError(
            f"the winner for {brief.problem} failed when run again: {timing.kind}: {timing.detail}"
        )
    winner, speedup = result.leaders[0], result.time_us / timing.time_us
    winner = replace(
        winner,
        time_us=timing.time_us,
        spread_us=timing.spread_us,
        tflops=winner.tflops * speedup,
        peak_share=winner.peak_share * speedup,
        tied=False,
    )
    return replace(
        result,
        time_us=timing.time_us,
        leaders=(winner,),
        baselines=baselines_of(final, timing.time_us),
        notes=result.notes | final.notes | {"date": f"{datetime.now(UTC):%Y-%m-%d}"},
    )


def default_output(machine: Machine) -> Path:
    return Path("results", f"bench-{machine.gpu.name}-{datetime.now(UTC):%Y%m%d-%H%M%S}.json")
