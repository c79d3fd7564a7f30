"""The axes of a space as Optuna's parameters, under their own names and with their own values.

A parameter has one distribution in every trial, since a categorical one may not change its choices. What
earlier choices leave of it is for `narrowing` to say.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from math import log
from typing import Any

from optuna import Trial
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from mmatune.config import KNOBS, Config
from mmatune.search.axis import Axis, merged
from mmatune.search.region import Region
from mmatune.search.space import Space

Params = Mapping[str, Any]


@dataclass(frozen=True)
class Parameter:
    """Numbers that have an order stay numbers. Other values are spelt as `--set` spells them."""

    axis: Axis
    distribution: IntDistribution | CategoricalDistribution
    params: dict[Any, int | str]  # for each value

    @classmethod
    def of(cls, axis: Axis) -> "Parameter":
        values = axis.values
        if axis.ordered and all(type(value) is int for value in values):
            steps = {high - low for low, high in pairwise(values)}
            numbers: dict[Any, int | str] = {value: value for value in values}
            if len(steps) == 1:
                return cls(axis, IntDistribution(values[0], values[-1], step=steps.pop()), numbers)
            if values[0] > 0:
                return cls(axis, IntDistribution(values[0], values[-1], log=True), numbers)
        words = list(map(KNOBS[axis.name].format if axis.name in KNOBS else str, values))
        return cls(axis, CategoricalDistribution(words), dict(zip(values, words, strict=True)))

    def value(self, param: Any) -> Any:
        """A number between two values stands for the closer."""
        if isinstance(self.distribution, CategoricalDistribution):
            return self.axis.values[int(self.distribution.to_internal_repr(param))]
        if param in self.params:
            return param
        scale = log if self.distribution.log and param > 0 else float
        return min(self.axis.values, key=lambda value: abs(scale(value) - scale(param)))

    def suggest(self, trial: Trial) -> Any:
        """The value that the trial's sampler gives it."""
        name, each = self.axis.name, self.distribution
        if isinstance(each, CategoricalDistribution):
            return self.value(trial.suggest_categorical(name, each.choices))
        return self.value(trial.suggest_int(name, each.low, each.high, step=each.step, log=each.log))


class Parameters:
    """`family` and `instr_k` choose a region, and its axes follow. An axis with one value is no parameter."""

    def __init__(self, space: Space) -> None:
        self.space = space
        depths = [Axis("instr_k", "instr", (r.kind.depth,), r.kind.depth) for r in space.regions]
        axes = (*space.axes, merged(depths)) if depths else ()
        self.by_name = {axis.name: Parameter.of(axis) for axis in axes if len(axis.values) > 1}

    @staticmethod
    def region_point(region: Region) -> dict[str, Any]:
        return {"family": region.kind.family, "instr_k": region.kind.depth}

    def params(self, config: Config) -> dict[str, Any]:
        """Where a config lies. Of one from outside the space, the values that no parameter has are left out."""
        point = {"instr_k": config.instr[2]} | self.space.home(config).point(config)
        return {
            name: self.by_name[name].params[value]
            for name, value in point.items()
            if name in self.by_name and value in self.by_name[name].params
        }

    def distributions(self, params: Params) -> dict[str, BaseDistribution]:
        return {name: self.by_name[name].distribution for name in params}
