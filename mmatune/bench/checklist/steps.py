"""The items of each step."""

import hashlib
import random
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, cycle, islice, product
from pathlib import Path
from statistics import geometric_mean

from mmatune.arithmetic import round_up
from mmatune.bench.cases import (
    fused_plans,
    kinds_of_product,
    random_plans,
    routed_plans,
    scaled_plans,
    varied_plans,
)
from mmatune.bench.checklist.bits import compare_sums, summation_plans
from mmatune.bench.checklist.programs import sanitized, tested
from mmatune.bench.checklist.rows import UNCOMPARED, Row
from mmatune.bench.landscapes import sub_grid
from mmatune.bench.published import CREDIT
from mmatune.bench.scorecard import PEERS, RANGE_TRIALS_S, TRIALS_S, BenchResult, bench
from mmatune.bench.suite import Case, grouped, microscaled, quantised, quick_suite, serving, within_reach
from mmatune.errors import NoAnswerError
from mmatune.launch import Kernel
from mmatune.plan import Plan
from mmatune.problem import MAX_RANGE, Problem, parse_problem
from mmatune.problem.routing import BALANCED, SKEWED
from mmatune.records import to_json
from mmatune.runtime.baselines.peers import DEQUANTISED, GROUPED, peers, refusal_on
from mmatune.runtime.values import Failure
from mmatune.tuning.job import Budget
from mmatune.tuning.request import SearchRequest
from mmatune.tuning.tuner import Tuner
from mmatune.verify.accuracy import INPUTS
from mmatune.verify.emulator_check import small_launch
from mmatune.verify.rules import able_families

_FIRST = (("4096x4096x4096", "bf16"), ("4096x4096x4096", "e4m3"))
_RIGHT_CASES = 128
_COMBINATIONS = 72
_ROUNDS = 4  # of every kind of product, which gives each every layout
_SANITIZED_CASES = (31, 79, 127)  # each takes as long as dozens of others
_IN_COLUMNS = ("a", "b", "out", "a_layout", "b_layout")
_LANDSCAPES = 6
_REPEAT_EVERY = 10  # configs of a landscape, of which one is timed twice to show the noise
_SHAPE_OVERHEAD_S = 8  # two finals, the peers and the emulator, beside a shape's trials


@dataclass(frozen=True)
class Item:
    """One row to be had. `plan` is assembled ahead; `run` is given the seconds that it may spend."""

    problem: Problem | None
    case: str
    plan: Plan | None
    run: Callable[[float], Row]

    @property
    def key(self) -> Row:
        if (p := self.problem) is None:
            return {"case": self.case}
        key: Row = {"shape": p.shape} | {name: getattr(p, name) for name in _IN_COLUMNS}
        key["case"] = " ".join([self.case, *_options(p)])
        return key | {"config": str(self.plan.config)} if self.plan else key


class Steps:
    def __init__(self, tuner: Tuner, folder: Path, problems: Sequence[Problem], tests: Path | None) -> None:
        """`problems`, if there are any, stand in for the usual ones."""
        assert tuner.card
        self._tuner, self._card, self._gpu = tuner, tuner.card, tuner.machine.gpu
        first = problems[:1] or [parse_problem(*case) for case in _FIRST]
        self._serving = _serving_like(problems[0]) if problems else [serving()[i] for i in (-2, 3, 1)]
        self._quantised, self._grouped = _routed_like(problems[0]) if problems else _routed_sample()
        problems = problems or [*quick_suite(), *microscaled()]
        # If the card can do none of them, a step says why.
        self._first, self._problems = (within_reach(each, self._gpu) or each for each in (first, problems))
        self._folder, self._tests = folder, tests

    def _of_kernel(
        self, plan: Plan, case: str, test: Callable[[Kernel], Row | Failure], *, for_speed: bool = False
    ) -> Item:
        def run(_: float) -> Row:
            built = self._tuner.compilers.collect(plan)
            # A kernel that spills is not worth timing, but it must still be right.
            if built.report.rejection and (for_speed or not built.kernel.cubin):
                return {"status": "refused", "detail": str(built.report.rejection)}
            row = test(built.kernel)
            return {"status": row.kind, "detail": row.detail} if isinstance(row, Failure) else row

        return Item(plan.problem, case, plan, run)

    def _compared(self, plan: Plan, clusters: int | None, kernel: Kernel) -> Row | Failure:
        outcome = self._card.check(replace(kernel, launch=plan.launch(clusters)))
        if isinstance(outcome, Failure):
            return outcome
        return {"status": "ok" if outcome.ok else "wrong", "detail": outcome.detail}

    def first(self) -> Iterator[Item]:
        """A measured winner beside cuBLAS, before anything else can use up the card's time."""
        against = "cublas", "cublaslt"
        for problem in self._first:
            yield Item(problem, "bench", None, partial(self._beside_peers, "first", problem, against))

    def tests(self) -> Iterator[Item]:
        def run(tests: Path, file: Path, seconds: float) -> Row:
            self._card.close()  # they have the card to themselves
            return tested(tests, file, self._folder / f"tests-{file.parent.name}.log", seconds)

        if tests := self._tests and self._tests.resolve():
            for file in on_card_tests(tests):
                yield Item(None, str(file.relative_to(tests)), None, partial(run, tests, file))

    def right(self) -> Iterator[Item]:
        """Random kernels on ragged shapes: all tiles through one cluster, then a grid of several."""
        if self._gpu.arch == "sm_90a":
            drawn = (replace(plan, problem=small_launch(plan).problem) for plan in random_plans(self._gpu))
        else:
            best = able_families(parse_problem("1x1x1"), self._gpu.arch)[0]
            drawn = (plan for plan in varied_plans(self._gpu, seed=1) if plan.config.family == best)
        scaled = (plan for seed in (1, 2) for plan in scaled_plans(self._gpu, seed))
        plans = list(islice(chain(scaled, drawn), _RIGHT_CASES))
        for index, plan in enumerate(plans):
            if not plan.takes_over_work:  # launch control has a cluster for each tile
                yield self._of_kernel(plan, "one cluster", partial(self._compared, plan, 1))
            yield self._of_kernel(plan, "whole grid", partial(self._compared, plan, None))
            if index in _SANITIZED_CASES and shutil.which("compute-sanitizer"):
                yield self._of_kernel(plan, "compute-sanitizer", sanitized)

    def families(self) -> Iterator[Item]:
        """Every family with each activation, and then with each of its types, through the layouts and the epilogues."""
        varied = islice(varied_plans(self._gpu), _ROUNDS * len(kinds_of_product(self._gpu)))
        for plan in chain(fused_plans(self._gpu), scaled_plans(self._gpu), varied):
            yield self._of_kernel(plan, "whole grid", partial(self._compared, plan, None))

    def combinations(self) -> Iterator[Item]:
        """Random grouped and quantised kernels. Every other one has all its tiles go through one cluster."""
        for plan, clusters in zip(islice(routed_plans(self._gpu), _COMBINATIONS), cycle((1, None))):
            case = "one cluster" if clusters and not plan.takes_over_work else "whole grid"
            yield self._of_kernel(plan, case, partial(self._compared, plan, clusters))

    def numerics(self) -> Iterator[Item]:
        for plan, inputs in product(summation_plans(self._gpu), INPUTS):
            yield self._of_kernel(plan, inputs, partial(compare_sums, self._card, plan, inputs=inputs))

    def _beside_peers(self, step: str, problem: Problem, against: Sequence[str], seconds: float) -> Row:
        """Without PyTorch, the time beside ours is cuBLASLt's best, and the row's detail says so."""
        budget = Budget(seconds=min(max(seconds - _SHAPE_OVERHEAD_S, seconds / 2), TRIALS_S))
        try:
            (result,) = self._benched(SearchRequest(problem, self._gpu), budget, against)
        except NoAnswerError as error:
            return {"status": "failed", "detail": str(error)}
        (self._folder / _file_name(step, problem)).write_bytes(to_json(result))
        baselines = {each.name: each for each in result.baselines}
        usual = baselines[peers(problem)[0]]
        other = baselines.get("cublaslt" + DEQUANTISED if problem.weights else "cublaslt", usual)
        cublas = other if other.time_us and not usual.time_us else usual
        remarks = [f"{result.trials.new + result.trials.reused} trials", usual.detail]
        peer = cublas.name if problem.groups or problem.weights else None
        if cublas.time_us and cublas.name != "cublas" and not peer:
            remarks.append(f"timed beside {cublas.name}")
        if result.published_h800_us:
            remarks.append(f"{result.published_h800_us:.1f} µs is {CREDIT}")
        if cublas.pdl:
            who = "both" if result.pdl else f"only {peer or 'cuBLAS'}"
            remarks.append(f"{who} with programmatic launch")
        elif cublas.against_us:
            remarks.append("both without programmatic launch")
        return {
            "config": str(result.config),
            "status": "ok" if cublas.time_us or not self._expects(cublas.name, problem) else UNCOMPARED,
            "time_us": cublas.against_us or result.time_us,
            "spread_us": None if cublas.against_us else result.leaders[0].spread_us,
            "cublas_us": cublas.time_us,
            "cublas_spread_us": cublas.spread_us,
            "peer": peer,
            "detail": "; ".join(filter(None, remarks)),
        }

    def _expects(self, peer: str, problem: Problem) -> bool:
        """DeepGEMM is built from source, and PyTorch lacks a grouped kernel for many cards."""
        is_grouped = peer.removesuffix(DEQUANTISED) in GROUPED
        is_rare = peer == "deepgemm" or (is_grouped and self._gpu.arch != "sm_90a")
        return not (is_rare or refusal_on(self._gpu.arch, peer, problem))

    def _benched(self, request: SearchRequest, budget: Budget, against: Sequence[str]) -> list[BenchResult]:
        """If no kernel works under programmatic launch, one without it is still worth having."""
        try:
            return bench(self._tuner, request, budget, against)
        except NoAnswerError:
            if not self._tuner.on_this_card(request, against).pdl:
                raise
        return bench(self._tuner, replace(request, pdl=False), budget, against)

    def fast(self) -> Iterator[Item]:
        for problem in self._problems:
            yield Item(problem, "bench", None, partial(self._beside_peers, "fast", problem, PEERS))

    def serving(self) -> Iterator[Item]:
        """Ranges: batch-invariant, which the card then proves, fused, and plain."""
        for case in self._serving:
            name = "batch-invariant" if case.batch_invariant else "range"
            yield Item(case.problem, name, None, partial(self._over_a_range, case))

    def quantised(self) -> Iterator[Item]:
        for problem in self._quantised:
            yield Item(problem, "bench", None, partial(self._beside_peers, "quantised", problem, PEERS))

    def grouped(self) -> Iterator[Item]:
        for problem in within_reach(self._grouped, self._gpu):
            yield Item(problem, "bench", None, partial(self._beside_peers, "grouped", problem, PEERS))

    def _over_a_range(self, case: Case, seconds: float) -> Row:
        """The times are geometric means over the sample of M."""
        request = SearchRequest(case.problem, self._gpu, batch_invariant=case.batch_invariant)
        try:
            results = self._benched(request, Budget(seconds=min(seconds / 2, RANGE_TRIALS_S)), PEERS)
        except NoAnswerError as error:
            return {"status": "failed", "detail": str(error)}
        step = "invariant" if case.batch_invariant else "range"
        (self._folder / _file_name(step, case.problem)).write_bytes(to_json(results))
        row: Row = {"time_us": geometric_mean(result.time_us for result in results)}
        ratios = [result.ratios.get("cublas") or result.ratios.get("cublaslt") for result in results]
        if all(ratios):
            row["cublas_us"] = geometric_mean(
                r.time_us * (ratio or 0) for r, ratio in zip(results, ratios, strict=True)
            )
        remarks = [f"a geometric mean over {len(results)} M"]
        if invariance := results[0].invariance:
            remarks.append(f"{invariance.order}, proved {invariance.proof}")
        # A kernel that the card found to differ was replaced, but says that the model of its sums is wrong.
        unlike = [each.example for each in results[0].refusals if each.reason == "not_invariant"]
        status = "wrong" if unlike else "ok" if all(ratios) else UNCOMPARED
        return row | {"status": status, "detail": "; ".join([*remarks, *unlike])}

    def record(self) -> Iterator[Item]:
        def timed(kernel: Kernel) -> Row | Failure:
            timing = self._card.measure(kernel)
            if isinstance(timing, Failure):
                return timing
            return {"status": "ok", "time_us": timing.time_us, "spread_us": timing.spread_us}

        for problem in self._problems[:_LANDSCAPES]:
            plans = sub_grid(problem, self._tuner.on_this_card(SearchRequest(problem, self._gpu), ()).gpu)
            random.Random(0).shuffle(plans)  # so that a card warming up favours no corner of the grid
            for case, chosen in (("first", plans), ("again", plans[::_REPEAT_EVERY])):
                yield from (self._of_kernel(plan, case, timed, for_speed=True) for plan in chosen)


def _serving_like(problem: Problem) -> list[Case]:
    """Small stand-ins, of its sizes."""
    shape = f"1..{max(min(problem.m, MAX_RANGE), 2)}x{round_up(problem.n, 2)}x{problem.k}"
    return [Case(parse_problem(shape), True), Case(parse_problem(shape, activation="swiglu"))]


def _routed_sample() -> tuple[list[Problem], list[Problem]]:
    """Of `bench`'s quantised cases and its grouped ones, those that say most about the goals."""
    weights = {(16, "int4"), (4096, "int4"), (16, "mxfp4")}
    down = [p for p, _ in quantised() if (p.m, p.weights) in weights and p.k > p.n and p.a == "bf16"]
    shapes = {("32768x1536x2048", 128), ("1024x4096x7168", 4), ("32768x7168x2048", 8)}
    return down, [p for p, _ in grouped() if (p.shape, p.groups) in shapes and p.routing == BALANCED]


def _routed_like(problem: Problem) -> tuple[list[Problem], list[Problem]]:
    """Stand-ins, of its sizes."""
    return (
        [parse_problem(problem.shape, weights="int4", group_size=128)],
        [parse_problem(problem.shape, groups=4, routing=SKEWED)],
    )


def on_card_tests(tests: Path) -> list[Path]:
    return sorted(tests.rglob("test_on_card.py"), reverse=True)  # the runtime's go ahead of what builds on it


def _options(problem: Problem) -> list[str]:
    """What sets the problem apart from others that have the same columns in a file."""
    usual = parse_problem(problem.shape, problem.a)
    names = (name for name in problem.__struct_fields__ if name not in _IN_COLUMNS)
    return [f"{name}={value}" for name in names if (value := getattr(problem, name)) != getattr(usual, name)]


def _file_name(step: str, problem: Problem) -> str:
    plain = problem == parse_problem(problem.shape, problem.a)
    digest = "" if plain else f"-{hashlib.sha256(to_json(problem)).hexdigest()[:6]}"
    return (
        f"{'bench' if step == 'fast' else step}-{problem.shape.replace('..', 'to')}-{problem.a}{digest}.json"
    )
