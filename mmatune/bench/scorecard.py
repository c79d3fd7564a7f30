"""Winners beside their peers, timed again in one interleaved run, and how they score against the goals."""

import time
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from statistics import geometric_mean
from typing import Literal

import msgspec
from msgspec.structs import asdict, replace

from mmatune.bench.published import LIKE_AN_H800, deepgemm_times_us
from mmatune.bench.suite import Case, sample_of
from mmatune.errors import MmatuneError, NoAnswerError
from mmatune.launch import Kernel
from mmatune.problem import RELU, Problem
from mmatune.records import Result
from mmatune.runtime.baselines.peers import DEQUANTISED, counterparts, refusal_on
from mmatune.runtime.machine import Machine
from mmatune.runtime.roofline import roofline_us
from mmatune.runtime.values import Failure
from mmatune.serve.dispatch import Buckets
from mmatune.tuning.events import Failed
from mmatune.tuning.finals import baselines_of
from mmatune.tuning.job import Budget, Job
from mmatune.tuning.request import SearchRequest
from mmatune.tuning.search import run_search
from mmatune.tuning.tuner import Tuner

SEARCH_S = 30
TRIALS_S = 22  # the rest of a search is its first guesses, its final and the winner's emulation
RANGE_S = 120  # a fifth of the ten minutes that a model's layers may take
RANGE_TRIALS_S = 70

PEERS = ("cublas", "cublaslt", "triton")
_LARGE_LAYER = 8192 * 8192  # weights, beside which a launch's own cost is small
_MOST_DECODED = 32  # rows


class BenchResult(Result, frozen=True, kw_only=True):
    """A winner whose `baselines` are all its peers. `search_s` is what its search took in this run.

    `published_h800_us` is DeepGEMM's time on an H800, as its authors published it. It was not measured here.
    """

    search_s: float
    roofline_us: float
    of_range: str | None = None
    published_h800_us: float | None = None

    @property
    def kind(self) -> str:
        """Which goals it counts toward."""
        activation = self.problem.epilogue.activation
        if self.problem.groups or self.problem.weights:
            return "other" if self.invariance else _kind_of(self.problem)
        return (
            "batch-invariant" if self.invariance else "fused" if activation not in (None, RELU) else "plain"
        )

    @property
    def ratios(self) -> dict[str, float]:
        return {baseline.name: baseline.ratio for baseline in self.baselines if baseline.ratio}


def _kind_of(p: Problem) -> str:
    """Of a grouped or quantised problem. The goals are for the product alone."""
    if (
        p.groups
        and p.scales == "block"
        and not (p.gather or p.epilogue.loads_vectors or p.epilogue.activation)
    ):
        return "grouped block fp8"
    if p.a != "bf16" or p.gather or not p.epilogue.is_identity:
        return "other"
    if p.groups:
        return "other" if p.weights else "grouped bf16"
    if (p.weights, p.group_size) != ("int4", 128) or p.n * p.k < _LARGE_LAYER:
        return "other"
    return "int4 decode" if p.m <= _MOST_DECODED else "int4 prefill" if p.m >= 4096 else "other"


class FailedShape(msgspec.Struct, frozen=True):
    """A shape with no result."""

    problem: Problem
    detail: str


class Standing(msgspec.Struct, frozen=True):
    """Our speed over one peer's, on the `shapes` shapes for which it was timed."""

    shapes: int
    geometric_mean: float
    worst: float
    worst_problem: Problem


class Goal(msgspec.Struct, frozen=True):
    """`met` is null while a shape that could change the answer has no figure."""

    name: str
    value: float | None
    unit: str
    met: bool | None


class Scorecard(msgspec.Struct, frozen=True):
    """The raw figures of `mmatune bench`. `shapes` is how many were asked for."""

    format: Literal[1]
    shapes: int
    results: tuple[BenchResult, ...]
    failures: tuple[FailedShape, ...]
    standings: dict[str, Standing]
    goals: tuple[Goal, ...]


def bench(
    tuner: Tuner, request: SearchRequest, budget: Budget, against: Sequence[str] = PEERS
) -> list[BenchResult]:
    """Search, or resume the search, then time the winner alone beside the peers: for a range, at a sample of M."""
    tuner.machine.require_device("bench")
    request = tuner.on_this_card(request, counterparts(against, request.problem))
    start = time.monotonic()
    won = run_search(tuner, Job(request, budget, cublas=False))
    search_s, buckets = time.monotonic() - start, Buckets.of(won.result, won.kernels)
    published_us = deepgemm_times_us()
    results = []
    for m in sample_of(request.problem):
        index = buckets.index(m)
        timed = _timed(
            tuner,
            replace(buckets.results[index], trials=won.result.trials, refusals=won.result.refusals),
            buckets.kernels[index].at(m),
            against,
        )
        of_range = request.problem.shape if request.problem.m_min else None
        floor_us = roofline_us(timed.problem, request.gpu)
        results.append(
            BenchResult(
                **asdict(timed),
                search_s=search_s,
                roofline_us=floor_us,
                of_range=of_range,
                published_h800_us=published_us.get(timed.problem),
            )
        )
    return results


def _timed(tuner: Tuner, result: Result, kernel: Kernel, against: Sequence[str]) -> Result:
    assert tuner.card
    problem = kernel.launch.problem
    final = tuner.card.final([kernel], baselines=counterparts(against, problem))
    (timing,) = final.timings
    if isinstance(timing, Failure):
        raise NoAnswerError(f"the winner for {problem} failed when run again: {timing.kind}: {timing.detail}")
    winner = result.leaders[0]
    speedup = result.time_us / timing.time_us * problem.flops / result.problem.flops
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
        problem=problem,
        time_us=timing.time_us,
        leaders=(winner,),
        baselines=baselines_of(final, timing),
        disturbed="final" if final.spoiled else result.disturbed,
        notes=result.notes | final.notes | {"date": f"{datetime.now(UTC):%Y-%m-%d}"},
    )


def bench_each(
    tuner: Tuner, cases: Sequence[Case], budget: Callable[[Problem], Budget]
) -> Iterator[Scorecard]:
    """The scorecard so far, after each case. A range counts as a shape for each M of its sample."""
    results, failures = [], []
    for problem, batch_invariant in cases:
        try:
            request = SearchRequest(problem, tuner.machine.gpu, batch_invariant=batch_invariant)
            results += bench(tuner, request, budget(problem))
        except Exception as error:
            failures += [FailedShape(problem.at(m), why_it_failed(error)) for m in sample_of(problem)]
            tuner.emit(Failed(problem, MmatuneError(failures[-1].detail)))
        yield score(sum(len(sample_of(case.problem)) for case in cases), results, failures)


def why_it_failed(error: Exception) -> str:
    """For the record of one item. Even a bug of ours should not waste the card's time for the others."""
    if isinstance(error, MmatuneError):
        return str(error)
    return f"a bug in mmatune: {type(error).__name__}: {error}"


def score(shapes: int, results: Sequence[BenchResult], failures: Sequence[FailedShape] = ()) -> Scorecard:
    standings = {}
    for peer in sorted({name for result in results for name in result.ratios}):
        timed = [(result.ratios[peer], result.problem) for result in results if peer in result.ratios]
        worst = min(timed, key=lambda pair: pair[0])
        standings[peer] = Standing(len(timed), geometric_mean(ratio for ratio, _ in timed), *worst)

    missing = shapes - len(results)

    def untimed(peer: str, among: Sequence[BenchResult]) -> int:
        """No goal waits for a shape that the peer cannot do on any such card."""
        return sum(peer not in r.ratios and not refusal_on(r.target.arch, peer, r.problem) for r in among)

    def on_average(peer: str, least: float, kind: str = "plain") -> Goal:
        name = f"a mean of {least:.2f}x {peer}{'' if kind == 'plain' else f', {kind}'}"
        among = [result for result in results if result.kind == kind]
        if not (timed := [result.ratios[peer] for result in among if peer in result.ratios]):
            return Goal(name, None, "x", None)
        mean, is_whole = geometric_mean(timed), not (missing or untimed(peer, among))
        return Goal(name, mean, "x", mean >= least if is_whole else None)

    def always(name: str, worst: float | None, unit: str, broken: bool, uncovered: int) -> Goal:
        return Goal(name, worst, unit, False if broken else None if uncovered or missing else True)

    def searches(what: str, most_s: int, among: Sequence[BenchResult]) -> Goal:
        """A resumed search had time that this run did not see."""
        longest = max((result.search_s for result in among), default=None)
        resumed = sum(bool(result.trials.reused) for result in among)
        return always(f"no {what} over {most_s} s", longest, " s", (longest or 0) > most_s, resumed)

    def at_least(peer: str, least: float, kind: str = "plain") -> Goal:
        among = [result for result in results if result.kind == kind]
        ratios = [result.ratios[peer] for result in among if peer in result.ratios]
        lowest, uncompared = min(ratios, default=None), untimed(peer, among) if ratios else 1
        name = f"no shape under {least:.2f}x {peer}{'' if kind == 'plain' else f', {kind}'}"
        return always(name, lowest, "x", (lowest or 1) < least, uncompared)

    of_ranges, of_one_m = ([r for r in results if bool(r.of_range) == wanted] for wanted in (True, False))
    goals = []
    if not results or any(result.kind == "plain" for result in results):
        goals += [on_average("cublas", 1.10), on_average("cublaslt", 1.00), at_least("cublas", 0.97)]
    # cuBLASLt is followed by one launch for any activation, where PyTorch needs up to four.
    for kind, goal, least, among in (
        ("fused", on_average, 1.15, ("cublas", "cublaslt")),
        ("batch-invariant", on_average, 0.95, ("cublas",)),
        ("int4 decode", on_average, 3.5, ("cublas" + DEQUANTISED,)),
        ("int4 prefill", at_least, 0.9, ("cublas" + DEQUANTISED,)),
        ("grouped bf16", on_average, 1.10, ("grouped-mm",)),
        ("grouped block fp8", on_average, 1.00, ("deepgemm",)),
    ):
        if any(result.kind == kind for result in results):
            goals += [goal(peer, least, kind) for peer in among]
    if published := [r.published_h800_us / r.time_us for r in results if r.published_h800_us]:
        mean, is_alike = geometric_mean(published), results[0].target.gpu in LIKE_AN_H800
        met = mean >= 1 if is_alike and not missing else None
        goals.append(Goal("a mean of 1.00x DeepGEMM as published for an H800", mean, "x", met))
    if of_one_m or not results:
        goals.append(searches("search", SEARCH_S, of_one_m))
    if of_ranges:
        goals.append(searches("range's search", RANGE_S, of_ranges))
    return Scorecard(1, shapes, tuple(results), tuple(failures), standings, tuple(goals))


def default_output(machine: Machine) -> Path:
    return Path("results", f"bench-{machine.gpu.name}-{datetime.now(UTC):%Y%m%d-%H%M%S}.json")
