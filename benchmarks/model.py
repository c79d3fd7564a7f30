"""How well the cost model ranks measured times, on shapes that it was not fitted to.

python -m benchmarks.model [--refit] [--training]

The Triton timings are those of PyTorch's AutoHeuristic (AlnisM/autoheuristic-datasets), read from
../shared/measured. Our own are the landscapes in results/*/record.csv.
"""

import argparse
import csv
import json
import re
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from scipy.stats import rankdata

from benchmarks.figures import Figure, show
from mmatune.arithmetic import ceil_div
from mmatune.config import Config, parse_pins
from mmatune.isa.gpus import GPUS, Gpu
from mmatune.isa.types import Floats
from mmatune.plan import Plan
from mmatune.problem import Problem, parse_problem
from mmatune.search.model import Constants, constants_for, predict, predicted_us, refit, triton
from mmatune.search.model.constants import UNFITTED
from mmatune.search.model.fit import fit
from mmatune.search.model.formula import evaluate
from mmatune.search.model.work import Work, stack
from mmatune.verify.rules import check, named

ROOT = Path(__file__).resolve().parents[1]
MEASURED = ROOT.parent / "shared" / "measured"
_RESOURCES = named("threads", "register_budget", "shared_memory")
CARDS = ("h100", "a100")
_OWN, _AS_OURS, _FITTED = "the card's constants", "the same, as our mma kernels", "constants fitted to Triton"
_WAVE_RATES = {"h100": (700e12, 5.5e12), "a100": (240e12, 3.5e12)}  # flops and L2 bytes a second


class Landscape(NamedTuple):
    """One problem's Triton configs and their times."""

    shape: triton.Shape
    configs: list[triton.Blocks]
    times_us: Floats

    @property
    def held_out(self) -> bool:
        """A third of the shapes. It depends on m, n and k alone, so a shape's layouts stay together."""
        return zlib.crc32(f"{self.shape.m}x{self.shape.n}x{self.shape.k}".encode()) % 3 == 0


class Scores(NamedTuple):
    """Picks are geometric means of the best time over the best picked; regret is the excess of the latter."""

    first: float
    three: float
    regret_of_ten: float
    correlation: float

    def meet(self, goal: "Scores") -> bool:
        """To the digits that are printed."""
        return (
            round(self.first, 3) >= goal.first
            and round(self.three, 3) >= goal.three
            and round(self.regret_of_ten, 4) <= goal.regret_of_ten
            and round(self.correlation, 2) >= goal.correlation
        )

    def __str__(self) -> str:
        return (
            f"first pick {self.first:.3f}, first three {self.three:.3f}, "
            f"regret of ten {self.regret_of_ten:.2%}, rank correlation {self.correlation:.2f}"
        )


# On the held-out shapes. No change to the model should lose any of this.
GOALS = {
    ("h100", _OWN): Scores(0.952, 0.981, 0.0003, 0.88),
    ("h100", _FITTED): Scores(0.968, 0.987, 0.0004, 0.92),
    ("a100", _OWN): Scores(0.970, 0.988, 0.0028, 0.89),
    ("a100", _AS_OURS): Scores(0.945, 0.981, 0.0018, 0.90),
    ("a100", _FITTED): Scores(0.978, 0.992, 0.0005, 0.93),
}


def score(pairs: Iterable[tuple[Floats, Floats]]) -> Scores:
    """Each pair is one problem's predicted and measured times."""
    shares, correlations = [], []
    for predicted, measured in pairs:
        picks = measured[np.argsort(predicted, kind="stable")]
        shares.append([picks.min() / picks[:count].min() for count in (1, 3, 10)])
        if np.ptp(measured):  # a ranking that tells nothing apart counts as 0
            ranks = rankdata(predicted), rankdata(measured)
            correlations.append(np.corrcoef(*ranks)[0, 1] if np.ptp(predicted) else 0.0)
    first, three, ten = np.exp(np.log(shares).mean(axis=0))
    return Scores(first, three, 1 / ten - 1, float(np.mean(correlations)))


@cache
def _blocks(name: str) -> triton.Blocks:
    return triton.Blocks(*map(int, re.findall(r"\d+", name)))


def read_triton(card: str) -> list[Landscape]:
    """The problems that the published baselines use: 16-bit, with lda, ldb and n multiples of 8."""
    landscapes = []
    with (MEASURED / f"inductor_mm_{card}.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            m, n, k, lda, ldb = (int(row[name]) for name in ("m", "n", "k", "lda", "ldb"))
            if row["dtype"] in ("f16", "bf16") and not any(extent % 8 for extent in (lda, ldb, n)):
                shape = triton.Shape(m, n, k, row["a_major"] == "K", row["b_major"] == "K", lda, ldb)
                names, times = zip(*(trial.split(":") for trial in row["trials"].split()), strict=True)
                landscapes.append(Landscape(shape, list(map(_blocks, names)), np.array(times, dtype=float)))
    return landscapes


def _work(landscapes: Sequence[Landscape], gpu: Gpu) -> Work:
    return stack([triton.describe(each.shape, config, gpu) for each in landscapes for config in each.configs])


def fit_triton(landscapes: Sequence[Landscape], gpu: Gpu) -> Constants:
    problems = np.repeat(np.arange(len(landscapes)), [len(each.configs) for each in landscapes])
    times_us = np.concatenate([each.times_us for each in landscapes])
    return fit(_work(landscapes, gpu), times_us, problems, UNFITTED, hold=50, iterations=30)


def model_times(landscapes: Sequence[Landscape], gpu: Gpu, constants: Constants) -> list[Floats]:
    ends = np.cumsum([len(each.configs) for each in landscapes])
    return np.split(evaluate(_work(landscapes, gpu), constants).time_us, ends[:-1])


def as_our_kernel(shape: triton.Shape, blocks: triton.Blocks, gpu: Gpu) -> Plan:
    """Our nearest mma kernel, legal or not, with as many CTAs on an SM as its resources allow."""
    problem = parse_problem(
        f"{shape.m}x{shape.n}x{shape.k}",
        a_layout="row" if shape.a_k_major else "col",
        b_layout="col" if shape.b_k_major else "row",
    )
    rows, columns = triton.warp_part(blocks)
    tile, warps = (blocks.m, blocks.n, blocks.k), (blocks.m // rows, blocks.n // columns)
    config = Config("mma", (16, 8, 16), tile, warps, min(2 * blocks.k, 128), None, max(blocks.stages, 2))
    problem = replace(
        problem,
        lda=max(shape.lda, problem.tensor("a").leading),
        ldb=max(shape.ldb, problem.tensor("b").leading),
    )
    plans = [Plan(problem, replace(config, ctas_per_sm=ctas), gpu) for ctas in (4, 3, 2, 1)]
    return next((plan for plan in plans if not check(plan, _RESOURCES)), plans[-1])


def our_times(landscapes: Sequence[Landscape], gpu: Gpu) -> list[Floats]:
    """What a search would predict, with no fit to Triton: our own kernels' work, and the card's constants."""
    return [
        np.array([predicted_us(as_our_kernel(each.shape, config, gpu)) for config in each.configs])
        for each in landscapes
    ]


def wave_times(landscapes: Sequence[Landscape], gpu: Gpu) -> list[Floats]:
    """The plain wave model, which has nothing to fit."""
    peak, l2 = _WAVE_RATES[gpu.name]

    def time(shape: triton.Shape, c: triton.Blocks) -> float:
        waves = ceil_div(ceil_div(shape.m, c.m) * ceil_div(shape.n, c.n), gpu.sm_count)
        each_k = max(2 * c.m * c.n / peak, 2 * (c.m + c.n) / l2)
        return waves * ceil_div(shape.k, c.k) * c.k * each_k * (1 + 1 / c.stages) * (1 + 16 / c.k)

    return [np.array([time(each.shape, config) for config in each.configs]) for each in landscapes]


def judge(landscapes: Sequence[Landscape], predicted: Sequence[Floats]) -> Scores:
    return score(zip(predicted, (each.times_us for each in landscapes), strict=True))


def refit_triton() -> None:
    fitted = {}
    for card in CARDS:
        constants = fit_triton([each for each in read_triton(card) if not each.held_out], GPUS[card])
        rounded = {name: float(f"{value:.4g}") for name, value in constants._asdict().items()}
        fitted[card] = {name: value for name, value in rounded.items() if value != getattr(UNFITTED, name)}
    triton.FITTED.write_text(json.dumps(fitted, indent=2) + "\n")


def triton_figures(card: str, held_out: bool) -> Iterator[Figure]:
    gpu, landscapes = GPUS[card], [each for each in read_triton(card) if each.held_out == held_out]
    shapes = len({each.shape[:3] for each in landscapes})
    side = "held-out" if held_out else "training"
    yield Figure(f"Triton's measured configs, {card}", f"{len(landscapes)} problems, {shapes} {side} shapes")
    yield Figure("  wave model", str(judge(landscapes, wave_times(landscapes, gpu))))
    fitted = model_times(landscapes, gpu, triton.fitted_constants(gpu))
    rankings = {_OWN: model_times(landscapes, gpu, constants_for(gpu)), _FITTED: fitted}
    if gpu.arch != "sm_90a":  # where Triton uses mma.sync throughout
        rankings[_AS_OURS] = our_times(landscapes, gpu)
    for name, predicted in rankings.items():
        scores, goal = judge(landscapes, predicted), GOALS[card, name]
        if held_out:
            yield Figure(f"  {name}", str(scores), "{}, {}, {:.2%}, {}".format(*goal), scores.meet(goal))
        else:
            yield Figure(f"  {name}", str(scores))
    ratios = np.concatenate(fitted) / np.concatenate([each.times_us for each in landscapes])
    yield Figure("  median error of a fitted time", f"{np.median(abs(ratios - 1)):.1%}")


def figures(cards: Sequence[str] = CARDS, *, held_out: bool = True) -> Iterator[Figure]:
    if not MEASURED.is_dir():
        yield Figure(
            "the ranking of Triton's configs", f"NOT CHECKED, since {MEASURED} is absent", "checked", False
        )
        return
    for card in cards:
        yield from triton_figures(card, held_out)


def read_record(path: Path) -> dict[Problem, list[tuple[Plan, float]]]:
    """A checklist's landscapes. The second timings of a config are there to show noise, and are left out."""
    gpu = GPUS[json.loads(path.with_name("machine.json").read_text())["target"]["gpu"]]
    landscapes = defaultdict(list)
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            if (row["case"], row["status"]) == ("first", "ok"):
                layouts = {name: row[name] for name in ("a_layout", "b_layout")}
                problem = parse_problem(
                    row["shape"], row["a"], b_dtype=row["b"], out_dtype=row["out"], **layouts
                )
                plan = Plan(problem, Config(**parse_pins([row["config"]])), gpu)
                landscapes[problem].append((plan, float(row["time_us"])))
    return landscapes


def report_record(path: Path) -> None:
    """Each shape is held out in turn, and predicted from a refit to the others."""
    landscapes = {problem: samples for problem, samples in read_record(path).items() if len(samples) > 1}
    shapes = {problem.shape for problem in landscapes}
    print(f"Our kernels, {path.parent.name}: {len(landscapes)} problems, {len(shapes)} shapes")

    def scores(constants_at: Callable[[str], Constants]) -> Scores:
        return score(
            (
                np.array([predict(plan, constants_at(problem.shape)).time_us for plan, _ in samples]),
                np.array([time_us for _, time_us in samples]),
            )
            for problem, samples in landscapes.items()
        )

    @cache
    def without(shape: str) -> Constants:
        others = [each for p, samples in landscapes.items() if p.shape != shape for each in samples]
        return refit(others, prior)

    if landscapes:
        prior = constants_for(next(iter(landscapes.values()))[0][0].gpu)
        print(f"  card's constants:      {scores(lambda _: prior)}")
        print(f"  refit to other shapes: {scores(without) if len(shapes) > 1 else 'there is no other shape'}")


def main(arguments: Sequence[str] | None = None, results: Path = ROOT / "results") -> int:
    parser = argparse.ArgumentParser(description="Judge the cost model on measured times.")
    parser.add_argument("--refit", action="store_true", help="first fit Triton's constants, and write them")
    parser.add_argument("--training", action="store_true", help="score the training shapes, to try a change")
    options = parser.parse_args(arguments)
    records = sorted(results.glob("*/record.csv"))
    for path in records:
        report_record(path)
    if not records:
        print("Our kernels: there is no results/*/record.csv, so the model is not judged on them")
    if options.refit and MEASURED.is_dir():
        refit_triton()
    return show(figures(held_out=not options.training))


if __name__ == "__main__":
    sys.exit(main())
