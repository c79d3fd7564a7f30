"""What a family tells the search."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from mmatune.config import Pins
from mmatune.isa.gpus import Gpu
from mmatune.problem import Problem
from mmatune.search.axis import Axis, Kind

Values = Mapping[str, Sequence[Any]]


class Effort(NamedTuple):
    """How many geometries try other techniques, and how many of those go on to climb every axis."""

    shortlist: int
    climbs: int


@dataclass(frozen=True)
class FamilySearch(ABC):
    """For one kind of instruction on one problem. Every knob that the family has is an axis without more ado."""

    problem: Problem
    gpu: Gpu
    kind: Kind

    most_stages: ClassVar[int]  # more hide no further latency
    effort: ClassVar[Effort]
    early_knobs: ClassVar[tuple[str, ...]] = ()  # they decide the registers and memory that other knobs have
    spills_by_accumulators: ClassVar[bool] = False  # whether kernels with as many tend to spill together

    @abstractmethod
    def geometry(self) -> list[Axis]:
        """The axes from which the instruction, the warps and the tile's M and N follow. They are chosen first."""

    @abstractmethod
    def values(self) -> Values:
        """For the knobs that do not take those of their declaration here."""

    @abstractmethod
    def techniques(self, axes: Values) -> list[list[Pins]]:
        """Rounds of changes that can alter which tile is best. A first guess keeps the best of each round."""

    def cures(self, pins: Pins) -> Mapping[str, Sequence[tuple[str, object]]]:
        """For a rule's name, knobs whose leaving their defaults can make pins legal that break it."""
        return {"promotion": [("unroll", 6), ("unroll", 8)]}

    def restated(self, pins: Pins) -> Pins:
        """Pins that follow another library's convention, in ours."""
        return pins

    @abstractmethod
    def landscape(self, *, small: bool) -> Values:
        """A few values of the axes that matter most, for a grid that is timed in full."""
