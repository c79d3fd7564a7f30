"""Seeded random legal kernels, for sweeps in the emulator and on the card."""

import random
from collections.abc import Iterator
from itertools import count

from mmatune.config import DEFAULTS
from mmatune.isa.gpus import Gpu
from mmatune.isa.types import FP8
from mmatune.plan import Plan
from mmatune.problem import Problem
from mmatune.search.space import Space
from mmatune.verify.rules import INPUT_TYPES, OUTPUT_TYPES

# Longer intervals and more splits make the emulator's check long. A knob whose turn it is takes every value.
_QUICK: dict[str, list[int | None]] = {
    "split_k": [1, 2, 3],
    "promote_k": [32, 64, 128, 256, None],
    "unroll": [1, 2, 3],
}
_NAMED_KNOBS = ("instr", "warps", "swizzle", "promote_k")


def random_plans(gpu: Gpu, seed: int = 0) -> Iterator[Plan]:
    """Endless plans over all types and layouts.

    The instruction, warps, swizzle and promote_k take turns to step through their values while the
    other knobs are drawn at random, so the first 128 plans cover every value of those four.
    """
    rng = random.Random(seed)
    for turn in count():
        for knob in _NAMED_KNOBS:
            # A value can be out of reach for one type or layout, so go on until it is met.
            yield next(plan for _ in count() if (plan := _draw(_random_problem(rng), gpu, knob, turn, rng)))


def _random_problem(rng: random.Random) -> Problem:
    a, out, m = rng.choice(INPUT_TYPES), rng.choice(OUTPUT_TYPES), rng.choice((16, 1024))
    if a in FP8:
        return Problem(m, 1024, 4096, a, rng.choice((a, a, "e4m3", "e5m2")), "f32", out, "row", "col")
    return Problem(m, 1024, 4096, a, a, "f32", out, rng.choice(("row", "col")), rng.choice(("row", "col")))


def _draw(problem: Problem, gpu: Gpu, knob: str, turn: int, rng: random.Random) -> Plan | None:
    whole = Space(problem, gpu, {})
    axis = next(axis for axis in whole.axes if axis.knob == knob)
    wanted = whole.config({axis.name: axis.values[turn % len(axis.values)]})
    # Half of the techniques are left out of each draw, or those drawn first would crowd out the rest.
    plain = {axis.name: [axis.usual] for axis in whole.axes if axis.knob in DEFAULTS and rng.random() < 0.5}
    config = Space(problem, gpu, {knob: getattr(wanted, knob)}, _QUICK | plain).sample(rng)
    return whole.plan(config) if config else None
