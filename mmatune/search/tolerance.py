"""Narrowing a region to an error budget, with few calls on the error model, which is slow.

Error falls as promotion gets more frequent, until the rounding of the totals makes it rise again. So the
values within a budget are one run, and only its ends have to be found.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

from mmatune.config import Config
from mmatune.search.families.base import Values
from mmatune.search.region import Region

Error = Callable[[Config], float]

_CLEAR = 1e-4  # a budget that no rounding of f32 totals reaches, at any K that the error model takes


@dataclass(frozen=True)
class Tolerated:
    """`region` is None if nothing is within the budget. `over` holds the examples that were found not to be."""

    region: Region | None
    over: dict[Config, float]


def tolerate(region: Region, error: Error, budget: float) -> Tolerated:
    """K is left unsplit if some promote_k will do. If none will, the region keeps only the splits that do."""
    over: dict[Config, float] = {}

    def example(axis: str, value: Any, fixed: Values) -> Config | None:
        return next(region.narrowed({**fixed, axis: [value]}).walk(), None)

    def from_first_within(axis: str, values: Iterable[Any], fixed: Values) -> list[Any]:
        rest = list(values)
        for i, value in enumerate(rest):
            if config := example(axis, value, fixed):
                if (found := error(config)) <= budget:
                    return rest[i:]
                over[config] = found
        return []

    values = region.values("promote_k") or [region.pins["promote_k"]]
    if allowed := from_first_within("promote_k", values[::-1], {})[::-1]:
        if budget < _CLEAR:
            allowed = from_first_within("promote_k", allowed, {})
        return Tolerated(region.narrowed({"promote_k": allowed}), over)

    ways: list[Values] = [{"promote_k": [min(over, key=over.__getitem__).promote_k]}]
    if region.values("reduce"):  # where the workspace would be too large, a cluster can still add the splits
        ways.append({**ways[0], "reduce": ["cluster"]})
    for fixed in ways:
        legal = takewhile(partial(example, "split_k", fixed=fixed), region.values("split_k")[1:])
        if splits := from_first_within("split_k", legal, fixed):
            return Tolerated(region.narrowed({**fixed, "split_k": splits}), over)
    return Tolerated(None, over)
