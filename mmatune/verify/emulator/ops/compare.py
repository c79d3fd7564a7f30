"""Comparison and selection."""

from collections.abc import Callable

import numpy as np

from mmatune.verify.emulator import floats
from mmatune.verify.emulator.lanes import Lanes
from mmatune.verify.emulator.machine import Warpgroup
from mmatune.verify.emulator.ops.bits import BITS
from mmatune.verify.emulator.ops.floating import FLOATS
from mmatune.verify.emulator.ops.integer import INTEGERS
from mmatune.verify.emulator.ptx.decoder import Decoder, computes
from mmatune.verify.emulator.ptx.operands import Source, all_junk, elementwise, moves_bits, spoiled, unsigned
from mmatune.verify.emulator.ptx.program import Step
from mmatune.verify.emulator.ptx.syntax import TYPE_BITS
from mmatune.verify.emulator.storage.memory import Array

Test = Callable[[Array, Array], Array]

_ORDERED: dict[str, Test] = {
    "eq": np.equal, "ne": np.not_equal,
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
}  # fmt: skip
_UNSIGNED = _ORDERED | {"lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal}
_FLOATING: dict[str, Test] = _ORDERED | {
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_COMBINERS: dict[str, Test] = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}
_SCALARS = (*BITS, *INTEGERS, "f32", "f64")


def _test(d: Decoder, dtype: str) -> Test:
    """For packed types, the results of the two halves alternate."""
    if dtype not in FLOATS:
        tests = _UNSIGNED if dtype[0] == "u" else _ORDERED
        return tests[d.choice("eq", "ne") if dtype in BITS else d.choice(*tests)]
    test, element, ftz = _FLOATING[d.choice(*_FLOATING)], dtype.removesuffix("x2"), d.flag("ftz")
    return lambda a, b: test(floats.decode(a, element, ftz=ftz), floats.decode(b, element, ftz=ftz))


def _operands(d: Decoder, dtype: str) -> tuple[list[Source], Callable[..., Array]]:
    """The sources, and a function that joins a test's result to the optional third."""
    if combiner := d.option(*_COMBINERS):
        return d.sources(dtype, dtype, "pred"), _COMBINERS[combiner]
    return d.sources(dtype, dtype), lambda result: result


@computes("setp")
def set_predicate(d: Decoder) -> Step:
    dtype = d.choice(*_SCALARS, *FLOATS)
    test, (first, second), packed = _test(d, dtype), d.pair("pred"), dtype.endswith("x2")
    sources, combine = _operands(d, dtype)
    if second is None and not packed:
        compute = test if len(sources) == 2 else lambda a, b, c: combine(test(a, b), c)
        return elementwise(first, sources, compute)

    def step(warpgroup: Warpgroup, lanes: Lanes) -> None:
        a, b, *rest = (source.value(warpgroup) for source in sources)
        junk, result = spoiled([source.junk(warpgroup) for source in sources], unsigned(1)), test(a, b)
        outcomes = (result[::2].copy(), result[1::2].copy()) if packed else (result, ~result)
        for destination, outcome in zip((first, second), outcomes, strict=True):
            if destination:
                destination.write(warpgroup, lanes, combine(outcome, *rest), junk)

    return step


@computes("set")
def set_value(d: Decoder) -> Step:
    result, dtype = d.choice(*_SCALARS, *FLOATS), d.choice(*_SCALARS, *FLOATS)
    test, destination, halves = _test(d, dtype), d.destination(result), 2 if dtype.endswith("x2") else 1
    sources, combine = _operands(d, dtype)

    def compute(a: Array, b: Array, *rest: Array) -> Array:
        holds = combine(test(a, b), *(np.repeat(c, halves) for c in rest))
        if result in FLOATS:
            return floats.encode(holds.astype(np.float64), result.removesuffix("x2")).view(destination.stored)
        return all_junk(holds, unsigned(TYPE_BITS[result] // halves)).view(destination.stored)

    return elementwise(destination, sources, compute)


@computes("selp", "slct")
def select(d: Decoder) -> Step:
    dtype = d.choice(*_SCALARS)
    chooser = "pred" if d.name == "selp" else d.choice("s32", "f32")
    ftz = chooser == "f32" and d.flag("ftz")

    def compute(a: Array, b: Array, c: Array) -> Array:
        return np.where(c if chooser == "pred" else (floats.flush(c, "f32") if ftz else c) >= 0, a, b)

    return elementwise(
        d.destination(dtype), d.sources(dtype, dtype, chooser), compute, moves_bits(compute, 2)
    )
