"""From pins that leave no legal config to some that do."""

from collections.abc import Iterator
from math import log2

import msgspec

from mmatune.config import KNOBS, Config, Pins
from mmatune.isa.gpus import Gpu
from mmatune.problem import Problem
from mmatune.search.axes import GEOMETRY
from mmatune.search.limits import NO_LIMITS, CompilerLimits
from mmatune.search.space import Space
from mmatune.verify.rules import able_families


def with_implied(problem: Problem, gpu: Gpu, pins: Pins) -> Pins:
    """The pins, with any open knob that has to leave its default for them to be legal.

    A space tries such knobs at their defaults first, and goes no further if a rule is then broken.
    A family that can be cured goes ahead of a later one that needs no cure.
    """
    for region in Space(problem, gpu, pins).candidates:
        if not region.obstacles:
            break
        cures = region.search.cures(region.pins)
        for knob, value in (cure for each in region.obstacles for cure in cures.get(each.rule, ())):
            if knob not in pins and _is_legal(
                problem, gpu, {**pins, knob: value, "family": region.kind.family}
            ):
                return {**pins, knob: value}
    return pins


def _is_legal(problem: Problem, gpu: Gpu, pins: Pins, limits: CompilerLimits = NO_LIMITS) -> bool:
    return next(Space(problem, gpu, pins, limits=limits).walk(), None) is not None


def nearest_legal(
    problem: Problem, gpu: Gpu, pins: Pins, limits: CompilerLimits = NO_LIMITS
) -> Config | None:
    """Change one pin if that is enough, in as few numbers and by as small a factor as can be.

    If it is not, keep each pin that is legal beside those kept before it. The family is the one that the
    pins were meant for, if it can serve.
    """
    if Space(problem, gpu, {}).unsupported():
        return None
    able, space = list(able_families(problem, gpu.arch)), Space(problem, gpu, pins)
    if limits is not NO_LIMITS:
        able = [family for family in able if _is_legal(problem, gpu, {"family": family}, limits)] or able
    for region in space.candidates:
        if (ours := region.search.restated(pins)) != pins and region.kind.family in able:
            return nearest_legal(problem, gpu, {**ours, "family": region.kind.family}, limits)
    meant = (space.regions[0] if space.regions else space.meant()).kind.family
    kept: dict[str, object] = {"family": meant if meant in able else able[0]}
    pins = {**pins, **kept}
    suspects = [{knob} for knob in pins if knob != "family" and not KNOBS[knob].always_legal]
    found = [
        config for knobs in (set(), *suspects) for config in _releasing(problem, gpu, pins, knobs, limits)
    ]
    if not found:
        for knob, value in pins.items():
            if _is_legal(problem, gpu, kept | {knob: value}, limits):
                kept[knob] = value
        found = list(_releasing(problem, gpu, pins, pins.keys() - kept.keys(), limits))
    return min(found, key=lambda config: _distance(config, pins), default=None)


def _releasing(
    problem: Problem, gpu: Gpu, pins: Pins, released: set[str], limits: CompilerLimits
) -> Iterator[Config]:
    held = {knob: value for knob, value in pins.items() if knob not in released}
    space = Space(problem, gpu, held, limits=limits)
    # A tile takes its size from the other geometric axes, so releasing it varies them all.
    vary = GEOMETRY if "tile" in released else {a.name for a in space.axes if a.knob in released} & GEOMETRY
    near = {knob: value for knob, value in pins.items() if knob != "instr"}
    if "tile" in pins:
        near["tile_k"] = pins["tile"][2]
    for config in space.walk(vary, near):  # each with the most stages that fit
        if "stages" in released:
            stages = min(max(pins["stages"], space.plan(config).least_stages), config.stages)
            config = msgspec.structs.replace(config, stages=stages)
        yield config


def _distance(config: Config, pins: Pins) -> tuple[int, float]:
    steps = [
        abs(log2(asked / got)) * (2 if knob == "tile" else 1)  # the tile is what a user least wants changed
        for knob, value in pins.items()
        for asked, got in zip(_sizes(value), _sizes(getattr(config, knob)), strict=True)
    ]
    return sum(step > 0 for step in steps), sum(steps)


def _sizes(value: object) -> tuple[float, ...]:
    """A knob's value as positive numbers. No swizzle acts as 16 bytes, and never as a long interval."""
    if isinstance(value, tuple):
        return value
    return (value or 16,) if isinstance(value, int) else (2**14,)
