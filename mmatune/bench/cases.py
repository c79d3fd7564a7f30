"""Seeded random legal kernels, for sweeps in the emulator and on the card."""

import random
from collections.abc import Iterator
from itertools import count, cycle, product
from typing import Any

from mmatune.config import DEFAULTS
from mmatune.isa.gpus import Gpu
from mmatune.isa.types import FP8
from mmatune.plan import Plan
from mmatune.problem import ACTIVATIONS, WEIGHTS, Problem, parse_problem
from mmatune.search.space import Space
from mmatune.verify.rules import able_families
from mmatune.verify.rules.problems import OUTPUT_TYPES, output_types, usable_instructions

# Longer intervals and more splits make the emulator's check long. A knob whose turn it is takes every value.
_QUICK: dict[str, list[Any]] = {
    "split_k": [1, 2, 3],
    "promote_k": [32, 64, 128, 256, None],
    "unroll": [1, 2, 3],
}
_NAMED_KNOBS = ("instr", "warps", "swizzle", "promote_k")
_WGMMA = {"family": "wgmma"}
_LAYOUTS = tuple(product(("row", "col"), repeat=2))
_EPILOGUES: tuple[dict[str, Any], ...] = (
    {},
    {"bias": True, "relu": True},
    {"alpha": -2.0, "beta": 3.0},
    {"batch": 3},
    {"alpha": 2.0, "beta": -1.0, "bias": True, "relu": True, "batch": 2},
)
_FUSED_OUTPUTS: tuple[dict[str, Any], ...] = (
    {},
    {"out_dtype": "e4m3", "out_scales": "block"},
    {"out_dtype": "f32"},
    {"out_dtype": "e4m3", "out_scales": "tensor"},
)
_QUANTISED: tuple[dict[str, Any], ...] = (
    *({"weights": name} for name in WEIGHTS),
    {"weights": "int4", "zero_points": True},
)
_UNQUANTISED: tuple[dict[str, Any], ...] = (
    {"dtype": "bf16"},
    {"dtype": "f16"},
    {"dtype": "s8", "scales": "row"},
    *({"dtype": "e4m3", "scales": scales} for scales in ("tensor", "row", "block")),
)


_MICROSCALED: tuple[dict[str, Any], ...] = (
    {"dtype": "nvfp4", "scale_layout": "row", "global_scale": True},
    *({"dtype": dtype, "scale_layout": "row"} for dtype in ("mxfp4", "mxfp8")),
)


def random_plans(gpu: Gpu, seed: int = 0) -> Iterator[Plan]:
    """Endless wgmma plans for plain products of 16-bit and fp8 types.

    The instruction, warps, swizzle and promote_k take turns to step through their values while the
    other knobs are drawn at random, so the first 128 plans cover every value of those four.
    """
    rng = random.Random(seed)
    for turn in count():
        for knob in _NAMED_KNOBS:
            # A value can be out of reach for one type or layout, so go on until it is met.
            yield next(plan for _ in count() if (plan := _draw(_random_problem(rng), gpu, knob, turn, rng)))


def _random_problem(rng: random.Random) -> Problem:
    a, out, m = rng.choice(("f16", "bf16", *FP8)), rng.choice(OUTPUT_TYPES), rng.choice((16, 1024))
    if a in FP8:
        return Problem(m, 1024, 4096, a, rng.choice((a, a, "e4m3", "e5m2")), "f32", out, "row", "col")
    return Problem(m, 1024, 4096, a, a, "f32", out, rng.choice(("row", "col")), rng.choice(("row", "col")))


def _draw(problem: Problem, gpu: Gpu, knob: str, turn: int, rng: random.Random) -> Plan | None:
    whole = Space(problem, gpu, _WGMMA)
    axis = next(axis for axis in whole.axes if axis.knob == knob)
    wanted = whole.regions[0].config({axis.name: axis.values[turn % len(axis.values)]})
    # Half of the techniques are left out of each draw, or those drawn first would crowd out the rest.
    plain = {axis.name: [axis.usual] for axis in whole.axes if axis.knob in DEFAULTS and rng.random() < 0.5}
    config = Space(problem, gpu, _WGMMA | {knob: getattr(wanted, knob)}, _QUICK | plain).sample(rng)
    return whole.plan(config) if config else None


def kinds_of_product(gpu: Gpu) -> list[tuple[str, str, str, str]]:
    """Each family with each A, B and accumulator that it has on the card, without mx or nv scales."""
    plain = (i for i in usable_instructions(gpu.arch) if i.scales == "none")
    return list(dict.fromkeys((i.family, i.a, i.b, i.acc) for i in plain))


def varied_plans(gpu: Gpu, seed: int = 0) -> Iterator[Plan]:
    """Endless plans on small ragged problems. Every round has each kind of product once, in a shuffled order.

    A kind moves on to another layout and epilogue in each round, so four rounds give it every layout.
    """
    rng = random.Random(seed)
    kinds = kinds_of_product(gpu)
    rng.shuffle(kinds)
    for turn, (family, a, b, acc) in enumerate(cycle(kinds)):
        step = sum(divmod(turn, len(kinds)))
        a_layout, b_layout = _LAYOUTS[step % len(_LAYOUTS)]
        options = _EPILOGUES[step % len(_EPILOGUES)] | {
            "b_dtype": b,
            "acc": acc,
            "out_dtype": rng.choice(output_types(acc)),
            "a_layout": a_layout,
            "b_layout": b_layout,
            "scales": rng.choice(("none", "tensor", "row", "block")) if a in FP8 else "none",
        }
        space = Space(_ragged(rng, a, options), gpu, {"family": family}, _QUICK)
        if config := space.sample(rng):
            yield space.plan(config)


def scaled_plans(gpu: Gpu, seed: int = 0) -> Iterator[Plan]:
    """Each family's products with mx or nv scales, on small ragged problems: plain, and with a whole epilogue."""
    rng = random.Random(seed)
    scaled = (i for i in usable_instructions(gpu.arch) if i.scales != "none")
    kinds = dict.fromkeys((i.family, i.a, i.b, i.scales) for i in scaled)
    for (family, a, b, scales), options in product(kinds, ({}, _EPILOGUES[-1] | {"global_scale": True})):
        shape = f"{rng.randrange(100, 300)}x{rng.randrange(100, 300)}x{32 * rng.randrange(9, 24)}"
        problem = parse_problem(shape, a, b_dtype=b, scales=scales, **options)
        space = Space(problem, gpu, {"family": family}, _QUICK)
        if config := space.sample(rng):
            yield space.plan(config)


def fused_plans(gpu: Gpu, seed: int = 0) -> Iterator[Plan]:
    """Each activation in each family that multiplies bf16, on small ragged problems, with every kind of output."""
    rng = random.Random(seed)
    families = dict.fromkeys(family for family, a, _, _ in kinds_of_product(gpu) if a == "bf16")
    outputs = cycle(_FUSED_OUTPUTS)
    for activation, family in product(ACTIVATIONS, families):
        shape = f"{rng.randrange(100, 200)}x{2 * rng.randrange(100, 200)}x{32 * rng.randrange(6, 12)}"
        for options in (next(outputs), {}):  # not every card has fp8
            problem = parse_problem(shape, activation=activation, bias=rng.random() < 0.5, **options)
            space = Space(problem, gpu, {"family": family}, _QUICK)
            if config := space.sample(rng):
                yield space.plan(config)
                break


def routed_plans(gpu: Gpu, seed: int = 0) -> Iterator[Plan]:
    """Endless plans with groups, quantised weights or both, on small ragged problems.

    Every round has each kind of input once in each family that takes it: weights alone, and then in groups.
    """
    rng = random.Random(seed)
    families = dict.fromkeys(family for family, *_ in kinds_of_product(gpu))
    kinds = [
        *((each, is_grouped) for each in _QUANTISED for is_grouped in (False, True)),
        *((each, True) for each in _UNQUANTISED),
        *((each, True) for each in _MICROSCALED if able_families(parse_problem("1x1x128", **each), gpu.arch)),
    ]
    rng.shuffle(kinds)
    for (inputs, is_grouped), family in cycle(product(kinds, families)):
        problem = _routed_problem(rng, inputs, is_grouped=is_grouped)
        if family in able_families(problem, gpu.arch):
            space = Space(problem, gpu, {"family": family}, _QUICK)
            if space.regions and (config := space.sample(rng)):
                yield space.plan(config)


def _routed_problem(rng: random.Random, inputs: dict[str, Any], *, is_grouped: bool) -> Problem:
    options: dict[str, Any] = inputs | {
        "bias": rng.random() < 0.4,
        "activation": rng.choice(("none", "none", "gelu", "swiglu", "swiglu_oai")),
        "out_scales": rng.choice(("none",) * 5 + ("block",)),
    }
    if weights := WEIGHTS.get(inputs.get("weights", "")):
        options["dtype"], options["global_scale"] = rng.choice(("f16", "bf16")), rng.random() < 0.25
        options["group_size"] = weights.group_size or rng.choice((None, 16, 32, 64, 128))
    elif inputs not in _MICROSCALED:
        options["b_layout"] = rng.choice(("col", "col", "row"))
    m = rng.randrange(100, 200)
    if is_grouped:  # with empty groups, one that may span tiles, and rows to spare
        counts = [rng.choice((0, rng.randrange(1, 40))) for _ in range(rng.choice((0, 3, 7, 40)))]
        counts.insert(rng.randint(0, len(counts)), rng.randrange(60, 300))
        m = sum(counts) + rng.choice((0, 9))
        options |= {"groups": len(counts), "routing": ",".join(map(str, counts))}
        options |= {"gather": rng.choice((None, 1, 2, 8)), "routing_weights": rng.random() < 0.4}
    n_unit = 32 if options["activation"] == "swiglu" else rng.choice((2, 32))
    k_unit = 128 if inputs in _MICROSCALED else rng.choice((4, 32, 32))
    n, k = rng.randrange(160, 320) // n_unit * n_unit, rng.randrange(260, 500) // k_unit * k_unit
    return parse_problem(f"{m}x{n}x{k}", **options)


def _ragged(rng: random.Random, dtype: str, options: dict[str, Any]) -> Problem:
    """Half of them have rows that every path can read in place, and a third have padded rows."""
    unit = rng.choice((1, 32))
    shape = "x".join(str(rng.randrange(most // 2, most) // unit * unit) for most in (200, 200, 400))
    tight = parse_problem(shape, dtype, **options)
    if rng.random() > 1 / 3:
        return tight
    lda, ldb, ldd = (tight.tensor(tensor).leading + max(unit, 2) for tensor in "abc")
    return parse_problem(shape, dtype, **options, lda=lda, ldb=ldb, ldd=ldd)
