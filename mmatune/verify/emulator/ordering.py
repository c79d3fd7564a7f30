"""Release and acquire through memory: flags, counters and fences.

A release leaves a message at its address: the clock of the releasing threads, and the clocks of
other clusters that they had learnt. A later atomic or volatile load of that address takes it.
"""

from dataclasses import dataclass

import numpy as np

from mmatune.verify.emulator.clocks import Import, Plane
from mmatune.verify.emulator.lanes import Lanes
from mmatune.verify.emulator.machine import Warpgroup
from mmatune.verify.emulator.memory import Array
from mmatune.verify.emulator.regions import Message
from mmatune.verify.emulator.spaces import find


@dataclass(frozen=True)
class Order:
    """The `.sem` and `.scope` of an atomic or volatile access."""

    semantics: str
    scope: str
    implicit: bool = False  # volatile, or an atomic with no .sem

    @property
    def releases(self) -> bool:
        return self.semantics in ("release", "acq_rel", "sc")

    @property
    def acquires(self) -> bool:
        return self.semantics in ("acquire", "acq_rel", "sc")

    @property
    def device_wide(self) -> bool:
        return self.scope in ("gpu", "sys")


def _merged(*messages: Message) -> Message:
    result: Message = {}
    for message in messages:
        for cluster, clock in message.items():
            known = result.setdefault(cluster, clock)
            if known is not clock:
                result[cluster] = np.maximum(known, clock)
    return result


def _imports(warpgroup: Warpgroup, lanes: Lanes) -> list[Import]:
    clocks = warpgroup.clocks
    return [entry for entry in clocks.agents.imports if clocks.informed(lanes.index, entry).any()]


def _log(warpgroup: Warpgroup, lanes: Lanes, clocks: Message, acquired: bool, trusted: bool = False) -> None:
    threads, tick = warpgroup.clocks.thread[lanes.index], warpgroup.device.timeline.tick()
    warpgroup.clocks.agents.imports.append(Import(threads, tick, clocks, acquired, trusted))


def fence(warpgroup: Warpgroup, lanes: Lanes, order: Order) -> None:
    if order.scope != "cta":
        warpgroup.clocks.widen(lanes)
    if order.releases:
        warpgroup.clocks.fenced[lanes.index] = warpgroup.device.timeline.now
        if order.device_wide:
            warpgroup.clocks.advance(lanes, Plane.STORED, Plane.STORED_DEVICE)
    if order.acquires and order.device_wide:
        seen = _merged(*(entry.clocks for entry in _imports(warpgroup, lanes) if not entry.acquired))
        if seen:
            _log(warpgroup, lanes, seen, acquired=True)


def publish(warpgroup: Warpgroup, lanes: Lanes, space: str, addresses: Array, order: Order) -> None:
    clocks = warpgroup.clocks
    if order.releases and order.scope != "cta":
        clocks.widen(lanes)
    clock = clocks.release(lanes, relaxed=not order.releases)
    if order.releases and order.device_wide:
        clocks.agents.plane(clock, Plane.STORED_DEVICE)[:] = clocks.agents.plane(clock, Plane.STORED)
    message = _merged({clocks.agents.cluster: clock}, *(entry.clocks for entry in _imports(warpgroup, lanes)))
    joined: dict[int, tuple[Message, Message]] = {}  # many addresses often hold the same message
    for address in np.unique(addresses).tolist():
        region, offset = find(warpgroup, space, address)
        old = region.messages.get(offset, message)
        if id(old) not in joined:
            joined[id(old)] = old, _merged(old, message)
        region.messages[offset] = joined[id(old)][1]


def receive(warpgroup: Warpgroup, lanes: Lanes, space: str, addresses: Array, order: Order) -> None:
    places = (find(warpgroup, space, address) for address in np.unique(addresses).tolist())
    found = {id(m): m for region, offset in places if (m := region.messages.get(offset))}
    message = _merged(*found.values())
    if (own := message.pop(warpgroup.clocks.agents.cluster, None)) is not None:
        warpgroup.clocks.acquire(lanes, own)
    if message:
        _log(
            warpgroup,
            lanes,
            message,
            order.acquires and order.device_wide,
            order.implicit and order.device_wide,
        )


def poll_is_news(warpgroup: Warpgroup, lanes: Lanes, addresses: Array, data: Array) -> bool:
    """Whether this instruction saw something else the last time that these lanes ran it."""
    key, seen = (warpgroup.device.timeline.line, lanes.bits), addresses.tobytes() + data.tobytes()
    if warpgroup.last_polled.get(key) == seen:
        return False
    warpgroup.last_polled[key] = seen
    warpgroup.device.changes += 1
    return True
