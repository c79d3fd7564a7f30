"""One choice of a search, and the instructions that share a set of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from mmatune.config import DEFAULTS, KNOBS
from mmatune.isa.families import Shape
from mmatune.isa.types import TYPES
from mmatune.problem import Problem


@dataclass(frozen=True)
class Axis:
    """One choice. `usual` is the value to try first; `ordered` says that close values act alike."""

    name: str
    knob: str
    values: tuple[Any, ...]
    usual: Any
    ordered: bool = True

    @classmethod
    def of_knob(cls, name: str, values: Sequence[Any] | None = None) -> "Axis":
        """As it is declared, or with other `values`. The usual one is its default, or else the first."""
        knob = KNOBS[name]
        values = tuple(values or knob.values)
        return cls(
            name, name, values, DEFAULTS[name] if DEFAULTS[name] in values else values[0], knob.ordered
        )

    def narrowed(self, values: Sequence[Any]) -> "Axis":
        """If the usual value goes, the closest number takes its place, or else the last value."""
        rest = replace(self, values=tuple(values), usual=values[-1])
        return replace(rest, usual=rest.outward_from(self.usual)[0])

    def outward_from(self, value: Any) -> list[Any]:
        if value not in self.values:
            sized = [v for v in self.values if isinstance(v, int) and isinstance(value, int)]
            value = min(sized, key=lambda v: abs(v - value), default=self.usual)
        return list(map(self.values.__getitem__, _outward(len(self.values), self.values.index(value))))


@cache
def _outward(count: int, centre: int) -> list[int]:
    return sorted(range(count), key=lambda i: (abs(i - centre), -i))


class Kind(NamedTuple):
    """A family's instructions of one K. They share their axes, and sum K alike."""

    family: str
    shapes: tuple[Shape, ...]

    @property
    def depth(self) -> int:
        return self.shapes[0][2]


def elements(problem: Problem, nbytes: int) -> int:
    return 8 * nbytes // TYPES[problem.a].bits


def merged(axes: Sequence[Axis]) -> Axis:
    """Axes of one name as one, whose usual value is the first's."""
    values = list(dict.fromkeys(value for axis in axes for value in axis.values))
    if axes[0].ordered:
        values.sort(key=lambda value: (value is None, value))
    return replace(axes[0], values=tuple(values))
