"""The configs that a search may propose: points on the axes, less those that a rule refuses."""

import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import asdict, replace

from mmatune.config import DEFAULTS, KNOBS, Config, Pins
from mmatune.isa.gpus import Gpu
from mmatune.isa.instructions import WARPGROUP_WARPS, WGMMA_K_BYTES, WGMMA_M
from mmatune.isa.types import TYPES
from mmatune.plan import Plan, ceil_div
from mmatune.problem import Problem
from mmatune.records import Rejection
from mmatune.search.axes import MOST_STAGES, all_axes
from mmatune.verify.rules import RULES, Rule, check, least_stages

Point = Mapping[str, Any]
_Orders = Mapping[str, Sequence[Any]]

_REACH = 4  # values of an ordered axis that count as neighbours


class Space:
    """A pinned knob takes its axes out. `narrowed` gives axes fewer values, as an error budget does."""

    def __init__(
        self,
        problem: Problem,
        gpu: Gpu,
        pins: Pins,
        narrowed: Mapping[str, Sequence[Any]] | None = None,
        pdl: bool = False,
    ) -> None:
        self.problem, self.gpu, self.pins, self._pdl = problem, gpu, dict(pins), pdl
        self._instr_k = WGMMA_K_BYTES // TYPES[problem.a].size
        every = [
            axis.narrowed((narrowed or {}).get(axis.name, axis.values)) for axis in all_axes(problem, pins)
        ]
        self.axes = tuple(axis for axis in every if axis.knob not in pins)
        self._usual = {axis.name: axis.usual for axis in every}

        # Entry i of `_new` holds the rules that can speak once i axes are chosen, and no sooner.
        depth = {axis.knob: i for i, axis in enumerate(self.axes, 1)}
        depth["tile_k"] = depth.get("tile", 0)
        depth["tile_mn"] = next((i for i, axis in enumerate(self.axes, 1) if axis.name == "repeats_n"), 0)
        self._new: list[list[Rule]] = [[] for _ in range(len(self.axes) + 1)]
        for rule in RULES:
            self._new[max((depth.get(name, 0) for name in rule.reads), default=0)].append(rule)
        self._so_far = [
            [rule for rules in self._new[: i + 1] for rule in rules] for i in range(len(self._new))
        ]

    def plan(self, config: Config) -> Plan:
        return Plan(self.problem, config, self.gpu, self._pdl)

    def config(self, point: Point) -> Config:
        """The config at a point, legal or not. Axes left out take their usual values, and stages the fewest."""
        at = self._usual | dict(point) | self.pins
        instr = at.setdefault("instr", (WGMMA_M, at["instr_n"], self._instr_k))
        rows = instr[0] * at["repeats_m"] * ceil_div(at["warps"][0], WARPGROUP_WARPS)
        tile = at.setdefault("tile", (rows, instr[1] * at["repeats_n"] * at["warps"][1], at["tile_k"]))
        at.setdefault("stages", 2)
        extents = (self.problem.m, self.problem.n)[:: -1 if at["swap"] else 1]
        one_line = any(e <= size * ctas for e, size, ctas in zip(extents, tile, at["cluster"], strict=False))
        moot = {
            "reduce": at["split_k"] == 1,
            "commit_k": (at["commit_k"] or 0) >= tile[2],
            "raster": one_line,
            "group": one_line,
        }
        at |= {knob: DEFAULTS[knob] for knob in moot if moot[knob] and knob not in self.pins}
        config = Config(*map(at.__getitem__, KNOBS))
        if "stages" in self.pins:
            return config
        plan = self.plan(config)
        stages = min(plan.most_stages, MOST_STAGES) - point["spare_stages"] if "spare_stages" in point else 0
        return replace(config, stages=max(stages, least_stages(plan)))

    def point(self, config: Config) -> dict[str, Any]:
        """Where a config lies. One from outside the space gives values that are not on the axes."""
        plan = self.plan(config)
        at = asdict(config) | {
            "instr_n": config.instr[1],
            "repeats_m": plan.repeats[0],
            "repeats_n": plan.repeats[1],
            "tile_k": config.tile[2],
            "spare_stages": max(min(plan.most_stages, MOST_STAGES) - config.stages, 0),
        }
        return {axis.name: at[axis.name] for axis in self.axes}

    def legal(self, point: Point) -> Config | None:
        """The config at a whole point, if it is on the axes and breaks no rule."""
        if any(point[axis.name] not in axis.values for axis in self.axes):
            return None
        config = self.config({axis.name: point[axis.name] for axis in self.axes})
        return None if self._first_broken(config, RULES) else config

    def _first_broken(self, config: Config, rules: Sequence[Rule]) -> Rule | None:
        plan = self.plan(config)
        return next((rule for rule in rules if rule.broken(plan)), None)

    def _outward(self, near: Point) -> _Orders:
        return {axis.name: axis.outward_from(near.get(axis.name, axis.usual)) for axis in self.axes}

    def walk(self, vary: Collection[str] = (), near: Point | None = None) -> Iterator[Config]:
        """Legal configs: every value of the axes in `vary`, and of the others the first that serves.

        Values are tried outward from those of `near`, or else from the usual ones.
        """
        return self._descend({}, self._outward(near or {}), vary)

    def shuffled(self, rng: random.Random) -> Iterator[Config]:
        """Every legal config at least once, depth first in a random order."""
        orders = {axis.name: rng.sample(axis.values, len(axis.values)) for axis in self.axes}
        return self._descend({}, orders, vary=orders)

    def sample(self, rng: random.Random) -> Config | None:
        return next(self.shuffled(rng), None)

    def _descend(
        self,
        point: Point,
        orders: _Orders,
        vary: Collection[str],
        dead_ends: list[tuple[Rule, Point]] | None = None,
    ) -> Iterator[Config]:
        """Depth first. A choice at its usual value changes nothing, so only rules that waited for it are asked."""
        depth = len(point)
        last = self.axes[depth - 1] if depth else None
        rules = self._new[depth] if last and point[last.name] == last.usual else self._so_far[depth]
        if rules and (broken := self._first_broken(self.config(point), rules)):
            if dead_ends is not None:
                dead_ends.append((broken, point))
            return
        if depth == len(self.axes):
            yield self.config(point)
            return
        axis, previous = self.axes[depth], None
        for value in orders[axis.name]:
            served = False
            for config in self._descend({**point, axis.name: value}, orders, vary, dead_ends):
                served = True
                if config != previous:  # spare stages past the last all give the fewest
                    yield (previous := config)
            if served and axis.name not in vary:
                return

    def neighbours(self, config: Config, along: Collection[str] | None = None) -> Iterator[Config]:
        """Legal configs a short step away on one axis. Later axes follow where they have to."""
        point = self.point(config)
        nearby = self._outward(point)
        for i, moved in enumerate(self.axes):
            if along is not None and moved.name not in along:
                continue
            others = [value for value in nearby[moved.name] if value != point[moved.name]]
            for value in others[: _REACH if moved.ordered else None]:
                kept = {axis.name: point[axis.name] for axis in self.axes[:i]} | {moved.name: value}
                if neighbour := self.legal(point | kept):
                    yield neighbour
                elif not self._first_broken(self.config(kept), self._so_far[i + 1]):
                    yield from self._descend(kept, nearby, ())

    def unsupported(self) -> list[Rejection]:
        """The rules that the problem breaks whatever the config. Ask a space with no pins."""
        return check(self.plan(self.config({})), [rule for rule in RULES if not rule.reads])

    def obstacles(self) -> list[Rejection]:
        """Why the space holds no legal config, or nothing if it holds one.

        The reasons are those of the config that got furthest down the list of rules.
        """
        dead_ends: list[tuple[Rule, Point]] = []
        if next(self._descend({}, self._outward({}), (), dead_ends), None):
            return []
        rank = {rule.name: i for i, rule in enumerate(RULES)}
        _, point = max(dead_ends, key=lambda dead_end: rank[dead_end[0].name])
        return check(
            self.plan(self.config(point)), [rule for rule in RULES if rule in self._so_far[len(point)]]
        )
