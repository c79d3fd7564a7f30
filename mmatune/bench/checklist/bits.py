"""Kernels whose output is their accumulators, to be compared with the model of the tensor cores bit for bit."""

from collections.abc import Iterator

import numpy as np

from mmatune.isa.gpus import Gpu
from mmatune.isa.instructions import instructions
from mmatune.isa.types import FP8, TYPES
from mmatune.launch import Kernel
from mmatune.plan import Plan
from mmatune.problem import parse_problem
from mmatune.runtime.card import Card
from mmatune.runtime.values import Failure
from mmatune.search.space import Space
from mmatune.verify.accuracy import Summation
from mmatune.verify.operands import random_operands

_WIDEST = 64
_SHAPE = f"64x{_WIDEST}x1040"


def summation_plans(gpu: Gpu) -> Iterator[Plan]:
    """For each family, float type, accumulator and depth of instruction: unpromoted, then promoted."""
    chosen = {
        (i.family, i.a, i.acc, i.k): i
        for i in instructions(gpu.arch)
        if i.a == i.b and TYPES[i.a].is_float and i.n <= _WIDEST
    }
    for promote_k in None, 128, 32, 512:
        for i in chosen.values():
            if promote_k in (32, 512) and i.a not in FP8:
                continue
            problem = parse_problem(_SHAPE, i.a, acc=i.acc, out_dtype="f64" if i.a == "f64" else "f32")
            space = Space(problem, gpu, {"family": i.family, "instr": i.shape, "promote_k": promote_k})
            if config := next(space.walk(), None):
                yield space.plan(config)


def differing_bits(card: Card, plan: Plan, kernel: Kernel, inputs: str) -> int | Failure:
    """How many elements of the card's output are not the model's."""
    operands = random_operands(plan.problem, 0, inputs)
    output = card.run(kernel, operands)
    if isinstance(output, Failure):
        return output
    a, b = (operands[name][0].astype(np.float64) for name in "ab")
    return int(np.count_nonzero(output[0] != Summation.of(plan).product(a, b.T)))
