"""What a rule is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import TypeVar

from mmatune.plan import Plan
from mmatune.plan.base import plan_types

_Plan = TypeVar("_Plan", bound=Plan)


class Level(IntEnum):
    """From the most basic to the most particular, which is the order in which rules are reported."""

    PROBLEM = 0
    INSTRUCTION = 1
    TILE = 2
    MEMORY = 3


@dataclass(frozen=True)
class Rule:
    """`reads` names the knobs that must be chosen before the rule can speak, the tile as `tile_mn` and `tile_k`.

    The search uses it to drop a config that is only partly chosen. A knob with a default need not be
    named: the rules are asked again when it leaves it. `search.nearest.with_implied` knows the few that help.
    `broken` is silent on a plan that is not of the rule's `kind`.
    """

    name: str
    reads: frozenset[str]
    broken: Callable[[Plan], str | None]
    kind: type[Plan] = Plan
    level: Level = Level.TILE
    description: str = ""

    @property
    def families(self) -> tuple[str, ...]:
        return tuple(name for name, plan_type in plan_types().items() if issubclass(plan_type, self.kind))


def rule(
    kind: type[_Plan], *reads: str, level: Level = Level.TILE
) -> Callable[[Callable[[_Plan], str | None]], Rule]:
    """The function gives the detail if the rule is broken. Its docstring says, for the manual, what is required."""

    def make(broken: Callable[[_Plan], str | None]) -> Rule:
        def of_its_kind(plan: Plan) -> str | None:
            return broken(plan) if isinstance(plan, kind) else None

        description = " ".join((broken.__doc__ or "").split())
        return Rule(broken.__name__, frozenset(reads), of_its_kind, kind, level, description)

    return make


def rules_in(namespace: Mapping[str, object]) -> list[Rule]:
    """Those that a module declares, in its order."""
    return [each for each in namespace.values() if isinstance(each, Rule)]
