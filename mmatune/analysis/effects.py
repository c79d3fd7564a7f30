"""Which knobs mattered, from pairs of trials that differ in one knob alone.

A search moves knobs together, and tries the good values late and often, so a knob's average time says more
about its company than about itself. Within a pair everything else is equal, whatever chose the pair. The
search steps from its best configs to their neighbours, so pairs are plentiful.

A knob is within the noise if its mean gap is under twice a trial's median interquartile range, and its widest
is under six times.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from random import Random
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmatune.config import KNOBS
from mmatune.store.queries import TimedTrials

# These cannot change alone, so a pair may differ in their followers too.
FOLLOWERS = {"family": ("instr",), "tile": ("instr", "warps"), "warps": ("instr",)}
# In interquartile ranges. A search steps from its luckiest trials, so equal kernels look further apart than one.
_LUCK = 2


@dataclass(frozen=True)
class Effect:
    """`mean` and `largest` are the slower time of a pair over the faster, less 1; the mean is geometric.

    `slower` and `faster` are the knob's values in the pair that is furthest apart.
    """

    knob: str
    pairs: int
    mean: float
    largest: float
    slower: object
    faster: object


@dataclass(frozen=True)
class Effects:
    """`found` has the largest mean first. `noise` is the mean gap that chance can give, for measured times."""

    found: tuple[Effect, ...] = ()
    confounded: tuple[str, ...] = ()  # varied, but never alone
    constant: tuple[str, ...] = ()
    noise: float | None = None


def knob_effects(history: TimedTrials) -> Effects:
    if len(history.configs) < 2:
        return Effects()
    by_time = np.argsort(history.times_us, kind="stable")
    logs = np.log(history.times_us)[by_time]

    # Each value gets a random tag, so that the exclusive or of some knobs' tags stands for their values.
    new_tag, tags, constant = partial(Random(0).getrandbits, 63), {}, []
    for knob in KNOBS:
        tag_of: defaultdict[object, int] = defaultdict(new_tag)
        column = np.fromiter(map(tag_of.__getitem__, map(attrgetter(knob), history.configs)), np.int64)
        if len(tag_of) == 1:
            constant.append(knob)
        else:
            tags[knob] = column[by_time]
    whole = np.bitwise_xor.reduce(list(tags.values())) if tags else np.zeros(len(logs), np.int64)

    found, confounded = [], []
    for knob, own in tags.items():
        followers = [tags[each] for each in FOLLOWERS.get(knob, ()) if each in tags]
        rest = np.bitwise_xor.reduce([whole, own, *followers])
        # Of trials that differ only in followers, the fastest stands for all.
        kept = np.sort(np.unique(rest ^ own, return_index=True)[1]) if followers else np.arange(len(logs))
        order = kept[np.argsort(rest[kept], kind="stable")]
        if (pairs := _pairs(rest[order], logs[order])) is None:
            confounded.append(knob)
            continue
        count, mean, ends = pairs
        faster, slower = (getattr(history.configs[by_time[order[end]]], knob) for end in ends)
        largest = logs[order[ends[1]]] - logs[order[ends[0]]]
        found.append(Effect(knob, count, float(np.expm1(mean)), float(np.expm1(largest)), slower, faster))

    spreads = [s / t for s, t in zip(history.spreads_us, history.times_us, strict=True) if s is not None]
    found.sort(key=lambda effect: -effect.mean)
    noise = _LUCK * median(spreads) if spreads else None
    return Effects(tuple(found), tuple(confounded), tuple(constant), noise)


def _pairs(groups: NDArray[Any], logs: NDArray[Any]) -> tuple[int, float, tuple[int, int]] | None:
    """The number of pairs within groups, their mean gap, and the ends of the widest. Each group is sorted."""
    starts = np.flatnonzero(np.append(True, groups[1:] != groups[:-1]))
    sizes = np.diff(starts, append=len(groups))
    if not (count := int((sizes * (sizes - 1) // 2).sum())):
        return None
    # The gap after the first i of n is crossed by i * (n - i) pairs.
    before = np.arange(1, len(groups) + 1) - np.repeat(starts, sizes)
    crossings = before * (np.repeat(sizes, sizes) - before)
    total = float((crossings[:-1] * np.diff(logs)).sum())
    first, last = starts[sizes > 1], (starts + sizes - 1)[sizes > 1]
    widest = np.argmax(logs[last] - logs[first])
    return count, total / count, (int(first[widest]), int(last[widest]))
