"""The legal config nearest to one that is not."""

from collections.abc import Iterator
from itertools import combinations
from math import log2

import msgspec

from mmatune.config import DEFAULTS, Config, Pins
from mmatune.isa.gpus import Gpu
from mmatune.problem import Problem
from mmatune.search.axes import GEOMETRY
from mmatune.search.space import Space
from mmatune.verify.rules import least_stages


def nearest_legal(problem: Problem, gpu: Gpu, pins: Pins) -> Config | None:
    """Change as few of the pins as can be, then as few of their numbers, then by the smallest factor."""
    if Space(problem, gpu, {}).unsupported():
        return None
    # A knob at its default is never what stands in the way, so there is no gain in releasing it.
    suspects = [knob for knob, value in pins.items() if knob not in DEFAULTS or value != DEFAULTS[knob]]
    for count in range(len(suspects) + 1):
        found = [
            config
            for released in combinations(suspects, count)
            for config in _releasing(problem, gpu, pins, set(released))
        ]
        if found:
            return min(found, key=lambda config: _distance(config, pins))
    return None


def _releasing(problem: Problem, gpu: Gpu, pins: Pins, released: set[str]) -> Iterator[Config]:
    space = Space(problem, gpu, {knob: value for knob, value in pins.items() if knob not in released})
    # A tile takes its size from the other geometric axes, so releasing it varies them all.
    vary = GEOMETRY if "tile" in released else {a.name for a in space.axes if a.knob in released} & GEOMETRY
    near = dict(pins) | ({"tile_k": pins["tile"][2]} if "tile" in pins else {})
    for config in space.walk(vary, near):  # each with the most stages that fit
        if "stages" in released:
            stages = min(max(pins["stages"], least_stages(space.plan(config))), config.stages)
            config = msgspec.structs.replace(config, stages=stages)
        yield config


def _distance(config: Config, pins: Pins) -> tuple[int, float]:
    steps = [
        abs(log2(asked / got))
        for knob, value in pins.items()
        for asked, got in zip(_sizes(value), _sizes(getattr(config, knob)), strict=True)
    ]
    return sum(step > 0 for step in steps), sum(steps)


def _sizes(value: object) -> tuple[float, ...]:
    """A knob's value as positive numbers. No swizzle acts as 16 bytes, and never as a long interval."""
    if isinstance(value, tuple):
        return value
    return (value or 16,) if isinstance(value, int) else (2**14,)
