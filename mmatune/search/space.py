"""The configs that a search may propose.

Knobs drawn independently are legal about one time in forty. So a point in the space names the
instruction, its repeats and the warps, from which the tile follows, and counts stages down from the
most that fit. A pinned knob takes its axes out of the space.
"""

import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from mmatune.config import Config, Pins
from mmatune.isa.gpus import Gpu
from mmatune.isa.instructions import WARPGROUP_WARPS, WGMMA_K_BYTES, WGMMA_M
from mmatune.isa.types import TYPES
from mmatune.plan import Plan, ceil_div
from mmatune.problem import Problem
from mmatune.records import Rejection
from mmatune.verify.rules import RULES, Rule, check

Point = Mapping[str, Any]

GEOMETRY = frozenset({"warps", "instr_n", "repeats_m", "repeats_n"})
_MOST_STAGES = 16  # more hide no further latency
_LONGEST_PROMOTION = 2048
_REACH = 4  # values of an ordered axis that count as neighbours


@dataclass(frozen=True)
class Axis:
    """One choice. `usual` is the value to try first; `ordered` says that close values act alike."""

    name: str
    knob: str
    values: tuple[Any, ...]
    usual: Any
    ordered: bool = True

    def narrowed(self, values: Sequence[Any]) -> "Axis":
        return replace(self, values=tuple(values), usual=self.usual if self.usual in values else values[-1])

    def outward_from(self, value: Any) -> list[Any]:
        if value not in self.values:
            sized = [v for v in self.values if isinstance(v, int) and isinstance(value, int)]
            value = min(sized, key=lambda v: abs(v - value), default=self.usual)
        centre = self.values.index(value)
        return [self.values[i] for i in sorted(range(len(self.values)), key=lambda i: (abs(i - centre), -i))]


def promotions(problem: Problem, pins: Pins) -> tuple[int | None, ...]:
    """The values of promote_k worth trying. One of K or more computes the same as never."""
    if "promote_k" in pins:
        return (pins["promote_k"],)
    bases = {WGMMA_K_BYTES // TYPES[problem.a].size, *pins.get("tile", ())[2:]}
    values = {base << doublings for base in bases for doublings in range(8)}
    return (*sorted(value for value in values if value < problem.k and value <= _LONGEST_PROMOTION), None)


class Space:
    """`narrowed` gives axes fewer values, such as those of promote_k that an error budget allows."""

    def __init__(
        self, problem: Problem, gpu: Gpu, pins: Pins, narrowed: Mapping[str, Sequence[Any]] | None = None
    ) -> None:
        self.problem, self.gpu, self.pins = problem, gpu, dict(pins)
        size = TYPES[problem.a].size
        self._instr_k = WGMMA_K_BYTES // size
        warps = ((4, 1), (8, 1), (4, 2), (12, 1), (8, 2), (16, 1), (4, 3), (4, 4))
        axes = (
            Axis("family", "family", ("wgmma",), "wgmma"),
            Axis("warps", "warps", warps, (8, 1), ordered=False),
            Axis("instr_n", "instr", tuple(range(8, 257, 8)), 256),
            Axis("repeats_m", "tile", (1, 2, 3, 4), 1),
            Axis("repeats_n", "tile", (1, 2), 1),
            Axis("promote_k", "promote_k", promotions(problem, pins), None),
            Axis("tile_k", "tile", tuple(width // size for width in (32, 64, 128, 256, 512)), 128 // size),
            Axis("swizzle", "swizzle", (0, 32, 64, 128), 128),
            Axis("spare_stages", "stages", tuple(range(_MOST_STAGES - 1)), 0),
        )
        every = [axis.narrowed((narrowed or {}).get(axis.name, axis.values)) for axis in axes]
        self.axes = tuple(axis for axis in every if axis.knob not in pins)
        self._usual = {axis.name: axis.usual for axis in every}
        self._rules = self._rules_by_depth()

    def _rules_by_depth(self) -> list[list[Rule]]:
        """Entry i holds the rules that can be decided once i axes are chosen, and no sooner."""
        depth = {axis.knob: i for i, axis in enumerate(self.axes, 1)}
        depth["tile_k"] = depth.get("tile", 0)
        depth["tile_mn"] = next((i for i, axis in enumerate(self.axes, 1) if axis.name == "repeats_n"), 0)
        rules: list[list[Rule]] = [[] for _ in range(len(self.axes) + 1)]
        for rule in RULES:
            rules[max((depth.get(name, 0) for name in rule.reads), default=0)].append(rule)
        return rules

    def plan(self, config: Config) -> Plan:
        return Plan(self.problem, config, self.gpu)

    def config(self, point: Point) -> Config:
        """The config at a point, legal or not. Axes left out take their usual values."""
        at = self._usual | dict(point) | self.pins
        instr = at.get("instr") or (WGMMA_M, at["instr_n"], self._instr_k)
        tile = at.get("tile") or (
            instr[0] * at["repeats_m"] * ceil_div(at["warps"][0], WARPGROUP_WARPS),
            instr[1] * at["repeats_n"] * at["warps"][1],
            at["tile_k"],
        )
        at |= {"instr": instr, "tile": tile, "stages": at.get("stages", 2)}
        config = Config(**{knob: at[knob] for knob in Config.__struct_fields__ if knob in at})
        if "stages" in self.pins or "spare_stages" not in point:
            return config
        return msgspec.structs.replace(config, stages=max(self._most_stages(config) - at["spare_stages"], 2))

    def _most_stages(self, config: Config) -> int:
        return min(self.plan(config).most_stages, _MOST_STAGES)

    def point(self, config: Config) -> dict[str, Any]:
        """Where a config lies. One from outside the space gives values that are not on the axes."""
        repeats_m, repeats_n = self.plan(config).repeats
        at = msgspec.structs.asdict(config) | {
            "instr_n": config.instr[1],
            "repeats_m": repeats_m,
            "repeats_n": repeats_n,
            "tile_k": config.tile[2],
            "spare_stages": max(self._most_stages(config) - config.stages, 0),
        }
        return {axis.name: at[axis.name] for axis in self.axes}

    def walk(self, vary: Collection[str] = (), near: Point | None = None) -> Iterator[Config]:
        """Legal configs: every value of the axes in `vary`, and of the others the first that serves.

        Values are tried outward from those of `near`, or else from the usual ones.
        """
        start = self._usual | dict(near or {})
        return self._descend({}, {axis.name: axis.outward_from(start[axis.name]) for axis in self.axes}, vary)

    def shuffled(self, rng: random.Random) -> Iterator[Config]:
        """Every legal config at least once, depth first in a random order."""
        orders = {axis.name: rng.sample(axis.values, len(axis.values)) for axis in self.axes}
        return self._descend({}, orders, vary=orders)

    def sample(self, rng: random.Random) -> Config | None:
        return next(self.shuffled(rng), None)

    def _descend(
        self,
        point: Point,
        orders: Mapping[str, Sequence[Any]],
        vary: Collection[str],
        dead_ends: list[list[Rejection]] | None = None,
    ) -> Iterator[Config]:
        depth = len(point)
        if self._rules[depth] or depth == len(self.axes):
            config = self.config(point)
            if broken := check(self.plan(config), self._rules[depth]):
                if dead_ends is not None:
                    dead_ends.append(broken)
                return
            if depth == len(self.axes):
                yield config
                return
        axis, previous = self.axes[depth], None
        for value in orders[axis.name]:
            served = False
            for config in self._descend({**point, axis.name: value}, orders, vary, dead_ends):
                served = True
                if config != previous:  # spare stages past the last all give two
                    yield (previous := config)
            if served and axis.name not in vary:
                return

    def neighbours(self, config: Config, along: Collection[str] | None = None) -> Iterator[Config]:
        """Legal configs a short step away on one axis. Later axes follow where they have to."""
        point = self.point(config)
        nearby = {axis.name: axis.outward_from(point[axis.name]) for axis in self.axes}
        for i, moved in enumerate(self.axes):
            if along is None or moved.name in along:
                kept = {axis.name: point[axis.name] for axis in self.axes[:i]}
                others = [value for value in nearby[moved.name] if value != point[moved.name]]
                for value in others[: _REACH if moved.ordered else None]:
                    yield from self._descend(kept | {moved.name: value}, nearby, ())

    def unsupported(self) -> list[Rejection]:
        """The rules that the problem breaks whatever the config."""
        return check(self.plan(self.config({})), [rule for rule in RULES if not rule.reads])

    def obstacles(self) -> list[Rejection]:
        """Why the space holds no legal config, or nothing if it holds one.

        The reasons are those of the config that got furthest down the list of rules.
        """
        dead_ends: list[list[Rejection]] = []
        orders = {axis.name: axis.outward_from(axis.usual) for axis in self.axes}
        if next(self._descend({}, orders, (), dead_ends), None):
            return []
        rank = {rule.name: i for i, rule in enumerate(RULES)}
        return max(dead_ends, key=lambda broken: rank[broken[0].rule])
