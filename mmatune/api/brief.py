"""From what the user asks to the space that can be searched, or to the reason why there is none."""

import math
from dataclasses import dataclass, field
from functools import cached_property

from mmatune.config import KNOBS, Config, Pins
from mmatune.errors import InputError, NoAnswerError
from mmatune.isa.gpus import Gpu
from mmatune.plan import Plan
from mmatune.problem import Problem
from mmatune.records import Refusal
from mmatune.search.axes import promotions
from mmatune.search.nearest import nearest_legal, with_implied
from mmatune.search.space import Space
from mmatune.verify.accuracy import Summation, relative_error

DEFAULT_MAX_ERROR = 1e-2


@dataclass(frozen=True)
class Brief:
    """What any winner must satisfy. Error is known before a kernel is made, so it narrows the space."""

    problem: Problem
    gpu: Gpu
    pins: Pins = field(default_factory=dict)
    max_error: float = DEFAULT_MAX_ERROR
    inputs: str | None = None
    pdl: bool = False

    def __post_init__(self) -> None:
        if math.isnan(self.max_error) or self.max_error < 0:
            raise InputError(f"the error budget is {self.max_error}; it must be 0 or more")
        if unsupported := Space(self.problem, self.gpu, {}).unsupported():
            raise InputError(f"no kernel for {self.problem} ({unsupported[0].rule}): {unsupported[0].detail}")

    def error(self, config: Config) -> float:
        return relative_error(Summation.of(Plan(self.problem, config, self.gpu)), self.problem.k, self.inputs)

    @cached_property
    def _pins(self) -> Pins:
        return with_implied(self.problem, self.gpu, self.pins)

    @cached_property
    def _errors(self) -> dict[int | None, float]:
        """The error of each value of promote_k for which some config is legal, with K unsplit unless pinned."""
        if obstacles := Space(self.problem, self.gpu, self._pins).obstacles():
            nearest = nearest_legal(self.problem, self.gpu, self.pins)
            reasons = "; ".join(map(str, obstacles))
            raise NoAnswerError(f"no legal config has these settings; {reasons}; the nearest is {nearest}")
        examples = [
            next(Space(self.problem, self.gpu, self._pins, {"promote_k": [value]}).walk(), None)
            for value in promotions(self.problem, self.pins)
        ]
        return {config.promote_k: self.error(config) for config in examples if config}

    @cached_property
    def space(self) -> Space:
        allowed = [value for value, error in self._errors.items() if error <= self.max_error]
        if not allowed:
            best = min(self._errors, key=self._errors.__getitem__)
            raise NoAnswerError(
                f"no config for {self.problem} is within the error budget of {self.max_error:g}; "
                f"the best error that can be had is {self._errors[best]:.3e}, with {_setting(best)}"
            )
        return Space(self.problem, self.gpu, self._pins, {"promote_k": allowed}, self.pdl)

    def feasible(self) -> "Brief":
        """Raise now what a search would raise later, so that a long run does not end on its last shape."""
        _ = self.space
        return self

    @property
    def refusals(self) -> list[Refusal]:
        over = [
            f"{_setting(value)} gives {error:.1e}"
            for value, error in self._errors.items()
            if error > self.max_error
        ]
        return (
            [Refusal("max_error", len(over), f"{', '.join(over)}; the budget is {self.max_error:g}")]
            if over
            else []
        )


def _setting(promote_k: int | None) -> str:
    return f"promote_k={KNOBS['promote_k'].format(promote_k)}"
