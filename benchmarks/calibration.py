"""How near the cost model's times are to libraries' measured ones, on (n, k) that it was not fitted to.

python -m benchmarks.calibration [--refit] [--card NAME ...] [--training]

Every ratio is a prediction over someone else's measurement. It says whether the model's scale can be trusted,
and nothing about how fast mmatune's kernels are.
"""

import argparse
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import mmatune
from benchmarks import library_times, model
from benchmarks.card_fit import good_kernels, refit_card
from benchmarks.figures import Figure, show
from benchmarks.library_times import (
    BANDS,
    CARDS,
    CUBLAS,
    Shape,
    as_collected,
    read_times,
    reference_us,
    sample,
    sgl_work,
)
from benchmarks.shortlist import shortlist
from mmatune.isa.gpus import GPUS, Gpu
from mmatune.isa.types import Floats
from mmatune.problem import Problem
from mmatune.search.guesses import best_guesses
from mmatune.search.model import constants_for, predicted_us
from mmatune.search.model.formula import evaluate
from mmatune.search.model.work import Work
from mmatune.search.space import Space

TYPICAL_GOAL = 0.07
LOW, HIGH = 0.85, 1.2
_UNBIASED = 0.05  # of a median ratio
_SANE = (0.75, 1.33)  # for the median where no time was fitted
_FAITHFUL = 0.03  # of the shortlist's winner from a search's
_WITH_TCGEN05 = "b200"
_GUESSED, _SEARCHED = 10, 3  # shapes of a card on which the shortlist is checked
_SEARCH_TRIALS = 12
_FP8_SHAPES = 31  # odd, so that it keeps step with no band of M
_FP8_LEAST_K = 512  # a shorter sum is hardly promoted
_QUANTISED_BYTES = 3  # that a pass over x reads and writes for each element
_STREAMED_M, _MULTIPLIED_US = 16, 100  # up to this M, and from this time at the peak, one resource decides


class Ratios(NamedTuple):
    """Predicted over measured, for each shape."""

    raw: Floats  # cuBLAS's own row, with L2 as warm as it was there
    reference: Floats  # the least time of any collection at this m or a larger one
    cold: Floats  # the row again, but predicted as a search predicts


def typical_error(ratios: Floats) -> float:
    return float(np.median(abs(ratios - 1)))


def _inside(ratios: Floats) -> NDArray[np.bool_]:
    return (ratios >= LOW) & (ratios <= HIGH)


def in_band(what: str, ratios: Floats) -> Figure:
    inside = _inside(ratios)
    value = f"{inside.mean():.1%} inside, from {ratios.min():.2f} to {ratios.max():.2f}"
    return Figure(what, value, f"always {LOW} to {HIGH}", bool(inside.all()))


def _time_us(work: Work, gpu: Gpu) -> float:
    return float(evaluate(work, constants_for(gpu)).time_us)


def _winner(problem: Problem, gpu: Gpu, **pins: object) -> Work:
    return next(iter(shortlist(Space(problem, gpu, pins), constants_for(gpu)).values()))


def ratios_of(card: str, shapes: Sequence[Shape]) -> Ratios:
    gpu, times, rows = GPUS[card], read_times(card), []
    for shape in shapes:
        work, cublas_us = good_kernels(shape, gpu, constants_for(gpu))[0], times[shape][CUBLAS]
        warm = {name: _time_us(as_collected(work, shape.problem(), gpu, name), gpu) for name in times[shape]}
        reference = max(time_us / reference_us(times, shape, name) for name, time_us in warm.items())
        rows.append((warm[CUBLAS] / cublas_us, reference, _time_us(work, gpu) / cublas_us))
    return Ratios(*np.array(rows).T)


def bf16_figures(card: str, shapes: Sequence[Shape]) -> Iterator[Figure]:
    times, (raw, reference, cold) = read_times(card), ratios_of(card, shapes)
    error, median = typical_error(raw), np.median(raw)
    yield Figure(
        f"{card}, {len(shapes)} shapes: the winner's predicted time over cuBLAS's measured bf16 time, median error",
        f"{error:.1%}",
        f"at most {TYPICAL_GOAL:.0%}",
        error <= TYPICAL_GOAL,
    )
    yield Figure(
        "  median ratio", f"{median:.3f}", f"within {_UNBIASED:.0%} of 1", abs(median - 1) <= _UNBIASED
    )
    for low, high in BANDS:
        band = raw[[low <= shape.m <= high for shape in shapes]]
        value = f"median ratio {np.median(band):.3f}, median error {typical_error(band):.1%}"
        yield Figure(f"  M from {low} to {high}", value)
    yield in_band("  over single rows", raw)
    yield in_band("  over the least time of any collection at this or a larger M", reference)
    pairs = library_times.pair_ratios(times)
    yield Figure(
        "  the rows' own noise: cuBLAS's measured time at M over that at M + 1, in the same tiles",
        f"median error {typical_error(pairs):.1%}, {_inside(pairs).mean():.1%} inside",
    )
    yield Figure(
        "  predicted with a cold L2, which the rows did not have: median error", f"{typical_error(cold):.1%}"
    )


def older_instruction_figures(card: str, shapes: Sequence[Shape]) -> Iterator[Figure]:
    """Our mma.sync kernels should stream weights as well as any, and must not be said to multiply as fast."""
    gpu, times = GPUS[card], read_times(card)

    def ratios(chosen: Sequence[Shape]) -> Floats:
        problems = [each.problem() for each in chosen]
        works = (as_collected(_winner(each, gpu, family="mma"), each, gpu, CUBLAS) for each in problems)
        return np.array([_time_us(work, gpu) for work in works]) / [times[each][CUBLAS] for each in chosen]

    streamed = ratios([shape for shape in shapes if shape.m <= _STREAMED_M])
    yield _sane(f"  our mma.sync winners, M up to {_STREAMED_M}", streamed)
    least_flops = _MULTIPLIED_US * 1e-6 * gpu.peak_for("bf16", "f32")
    multiplied = ratios([shape for shape in shapes if shape.problem().flops >= least_flops])
    yield Figure(
        f"  our mma.sync winners, {len(multiplied)} large products",
        f"median ratio {np.median(multiplied):.2f}, least {multiplied.min():.2f}",
        f"always over {HIGH}",
        bool(multiplied.min() > HIGH),
    )


def _sane(what: str, ratios: Floats) -> Figure:
    median, (low, high) = np.median(ratios), _SANE
    value = f"median ratio {median:.2f}, from {ratios.min():.2f} to {ratios.max():.2f}"
    return Figure(f"{what}, {len(ratios)} shapes", value, f"median {low} to {high}", low <= median <= high)


def _quantised_ratio(work: Work, problem: Problem, gpu: Gpu, collected: Mapping[str, float]) -> float:
    """These rows also quantise x, so a launch and a pass over it are added to ours."""
    ((library, measured_us),), constants = collected.items(), constants_for(gpu)
    work = as_collected(work, problem, gpu, library)
    pass_us = 1e6 * _QUANTISED_BYTES * problem.m * problem.k / (gpu.dram_bytes_per_s * constants.dram_share)
    return (_time_us(work, gpu) + constants.launch_us + pass_us) / measured_us


def quantised_figures(card: str, *, held_out: bool) -> Iterator[Figure]:
    """No fp8 or fp4 time is fitted."""
    gpu = GPUS[card]
    pins = {} if card == _WITH_TCGEN05 else {"promote_k": 128}  # tcgen05's sums need no promotion
    for name, dtype, scales in (
        ("fp8", "e4m3", "row"),
        ("fp8_block", "e4m3", "block"),
        ("nvfp4", "e2m1", "nv"),
    ):
        times = read_times(card, name)
        shapes = [shape for shape in sample(times, held_out=held_out, draws=1) if shape.k >= _FP8_LEAST_K]
        if not shapes:
            continue
        rows = [(shape.problem(dtype, scales=scales), times[shape]) for shape in _spread(shapes, _FP8_SHAPES)]
        (library,) = times[shapes[0]]
        what = f"  {dtype} with {scales} scales, over {library}'s measured time"
        ours = [_quantised_ratio(_winner(each, gpu, **pins), each, gpu, row) for each, row in rows]
        winners = _sane(what, np.array(ours))
        if (card, library) != (_WITH_TCGEN05, "sgl_kernel"):
            yield winners
            continue
        # Its kernels are known, and are not tuned to the shape, so the scale is judged on those.
        yield Figure(winners.what, winners.value)
        theirs = [_quantised_ratio(sgl_work(each, gpu), each, gpu, row) for each, row in rows]
        yield _sane("  the same in that library's own tiles", np.array(theirs))


def deepgemm_figure() -> Figure:
    gpu, ratios = GPUS["h800"], []
    for shape, measured_us in library_times.read_deepgemm().items():
        work = _winner(shape.problem("e4m3", scales="block"), gpu, promote_k=128)
        # A profiler's time of the kernel alone leaves out the launch.
        ratios.append((_time_us(work, gpu) - constants_for(gpu).launch_us) / measured_us)
    return _sane("h800: predicted block-scaled e4m3 over DeepGEMM's measured time", np.array(ratios))


def guessed_figure(card: str, shapes: Sequence[Shape]) -> Figure:
    """With no card, a search's first guess is as a rule its winner."""
    gpu, ratios = GPUS[card], []
    for shape in _spread(shapes, _GUESSED):
        space = Space(shape.problem(), gpu, {})
        cost = cache(lambda config, space=space: predicted_us(space.plan(config)))
        ratios.append(_time_us(_winner(space.problem, gpu), gpu) / cost(best_guesses(space, cost)[0]))
    error = np.mean(abs(np.array(ratios) - 1))
    return Figure(
        f"  the shortlist's winner over a search's first guess, {len(ratios)} shapes",
        f"mean error {error:.1%}, from {min(ratios):.3f} to {max(ratios):.3f}",
        f"at most {_FAITHFUL / 2:.1%}",
        error <= _FAITHFUL / 2,
    )


def _spread(shapes: Sequence[Shape], count: int) -> list[Shape]:
    return [shapes[(2 * index + 1) * len(shapes) // (2 * count)] for index in range(count)]


def searched_figure(card: str, shapes: Sequence[Shape]) -> Figure:
    """A real search also asks ptxas, counts the finalists' SASS and runs the emulator."""
    gpu, ratios = GPUS[card], []
    for shape in _spread(shapes, _SEARCHED):
        tuned = mmatune.tune(tuple(shape), "bf16", gpu=card, predict=True, trials=_SEARCH_TRIALS, db=None)
        ratios.append(_time_us(_winner(shape.problem(), gpu), gpu) / tuned.result.time_us)
    return Figure(
        "  the shortlist's winner over a real predicted search's",
        ", ".join(f"{ratio:.3f}" for ratio in ratios),
        f"within {_FAITHFUL:.0%}",
        all(abs(ratio - 1) <= _FAITHFUL for ratio in ratios),
    )


def figures(cards: Sequence[str] = CARDS, *, held_out: bool = True) -> Iterator[Figure]:
    if not library_times.FOLDER.is_dir():
        yield Figure(
            "the calibration", f"NOT CHECKED, since {library_times.FOLDER} is absent", "checked", False
        )
    else:
        for card in cards:
            shapes = sample(read_times(card), held_out=held_out, draws=len(BANDS))
            yield from bf16_figures(card, shapes)
            yield from quantised_figures(card, held_out=held_out)
            if card == _WITH_TCGEN05:
                yield from older_instruction_figures(card, shapes)
            if card in (*model.CARDS, _WITH_TCGEN05):  # one for each family that wins
                yield guessed_figure(card, shapes)
                yield searched_figure(card, shapes)
        if "h100" in cards:
            yield deepgemm_figure()
    yield from model.figures([card for card in model.CARDS if card in cards], held_out=held_out)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Judge the cost model's scale on libraries' measured times.")
    parser.add_argument("--refit", action="store_true", help="fit each card's figures and write them instead")
    parser.add_argument("--card", nargs="+", choices=CARDS, default=CARDS, help="only these")
    parser.add_argument("--training", action="store_true", help="judge the training shapes, to try a change")
    options = parser.parse_args(arguments)
    if not (options.refit and library_times.FOLDER.is_dir()):
        return show(figures(options.card, held_out=not options.training))
    for card in options.card:
        print(f"{card}:", *(f"{name}={value:g}" for name, value in refit_card(card).items()), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
