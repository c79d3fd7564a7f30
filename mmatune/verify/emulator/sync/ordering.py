"""Release and acquire through memory: flags, counters and fences.

A release leaves a message at its address: the clock of the releasing threads, and the clocks of
other clusters that they had learnt. A later atomic or volatile load of that address takes it, unless it comes
too early for the write, and then it takes the message and the value from before.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from mmatune.verify.emulator.findings import Schedule
from mmatune.verify.emulator.lanes import WARP, Lanes, lanes_of
from mmatune.verify.emulator.machine import Warpgroup
from mmatune.verify.emulator.storage.memory import Array
from mmatune.verify.emulator.storage.regions import GlobalBuffer, SharedMemory
from mmatune.verify.emulator.storage.spaces import find
from mmatune.verify.emulator.sync.clocks import Import, Plane
from mmatune.verify.emulator.sync.flags import Flag, Message, Write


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


@dataclass(frozen=True, slots=True)
class _Place:
    region: SharedMemory | GlobalBuffer
    offset: int
    flag: Flag
    rows: list[int]  # which of the instruction's lanes name it
    before: bytes  # what it held before the instruction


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


def join_total_order(warpgroup: Warpgroup) -> None:
    """A `fence.sc`. It is taken to speak for the whole cluster, which errs towards passing a kernel."""
    cluster = warpgroup.cluster
    cluster.fenced = warpgroup.device.timeline.now
    for write in cluster.unfenced:
        write.fenced = cluster.fenced
    cluster.unfenced.clear()


def fence(warpgroup: Warpgroup, lanes: Lanes, order: Order) -> None:
    if order.semantics == "sc":
        join_total_order(warpgroup)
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


class Places:
    """The flags that one instruction's lanes name. Memory that only one thread sees has none."""

    def __init__(self, warpgroup: Warpgroup, lanes: Lanes, space: str, addresses: Array, width: int) -> None:
        self._warpgroup, self._lanes, self._addresses, self._width = warpgroup, lanes, addresses, width
        rows: dict[int, list[int]] = {}
        for row, address in enumerate(addresses.tolist()):
            rows.setdefault(address, []).append(row)
        self._places = []
        for address, mine in rows.items():
            region, offset = find(warpgroup, space, address)
            if isinstance(region, SharedMemory | GlobalBuffer):
                flag = region.flags.get(offset) or region.flags.setdefault(offset, Flag())
                self._places.append(_Place(region, offset, flag, mine, region.peek(offset, width)))
        warpgroup.device.suspect(Schedule.REVERSE)

    def missable(self, leaves_alone: Callable[[list[int], Array], Array] | None = None) -> list[list[Write]]:
        """For each flag, the writes that these lanes could be too early for, the latest first.

        An atomic can be earlier only where it `leaves_alone` the old value: that takes rows, and their bytes.
        """
        earlier = [(p, write) for p in self._places if p.before == p.flag.value for write in p.flag.writes]
        if leaves_alone and earlier:
            rows = [row for place, _ in earlier for row in place.rows]
            old = np.frombuffer(b"".join(write.old * len(place.rows) for place, write in earlier), np.uint8)
            starts = np.cumsum([0, *(len(place.rows) for place, _ in earlier[:-1])])
            alone = leaves_alone(rows, old.reshape(len(rows), -1))
            earlier = list(compress(earlier, np.logical_and.reduceat(alone, starts)))
        flags, writes = {place.flag for place, _ in earlier}, {write for _, write in earlier}
        return [
            [write for write in self._unseen(place) if write in writes] if place.flag in flags else []
            for place in self._places
        ]

    def _unseen(self, place: _Place) -> Iterator[Write]:
        warpgroup, lanes = self._warpgroup, self._lanes.index[place.rows]
        for write in reversed(place.flag.writes):
            # `fence.sc` has one order over the whole card, so a write before an earlier one cannot be missed.
            if (
                0 < write.fenced <= warpgroup.cluster.fenced
                or warpgroup.clocks.knows(lanes, write.events[None]).any()
            ):
                return
            yield write

    def outcome(self, missed: Sequence[Write | None]) -> Array:
        """The bytes that each lane reads, if it is too early for its flag's write in `missed`."""
        data = np.zeros((len(self._addresses), self._width), np.uint8)
        for place, write in zip(self._places, missed, strict=True):
            if len(value := write.old if write else place.before) == self._width:
                data[place.rows] = np.frombuffer(value, np.uint8)
        return data

    def current(self) -> Array:
        """The bytes that each lane would read if it ran the instruction again."""
        data = np.zeros((len(self._addresses), self._width), np.uint8)
        for place in self._places:
            data[place.rows] = np.frombuffer(
                place.region.peek(place.offset, self._width) or bytes(1), np.uint8
            )
        return data

    def watch(self, watcher: Callable[[], None]) -> None:
        events = self._warpgroup.access(self._lanes.index, Plane.EXECUTED, "read").events
        for place in self._places:
            place.flag.watchers.append((events[place.rows], watcher))

    def on_time(self, missed: Sequence[Write | None]) -> Array:
        """Which lanes miss nothing."""
        marks = np.ones(len(self._addresses), np.bool_)
        for place, write in zip(self._places, missed, strict=True):
            marks[place.rows] = write is None
        return marks

    def receive(self, order: Order, data: Array, missed: Sequence[Write | None]) -> None:
        """The lanes have read `data`."""
        warpgroup, lanes, cluster = self._warpgroup, self._lanes, self._warpgroup.cluster
        for place in self._places:
            if isinstance(place.region, GlobalBuffer):
                cluster.polls += 1
                cluster.watched[place.flag] = place.flag.version
        if not any(missed) and not self._is_news(data):
            return
        messages = ((write or place.flag).message for place, write in zip(self._places, missed, strict=True))
        message = _merged(*{id(each): each for each in messages}.values())
        if (own := message.pop(warpgroup.clocks.agents.cluster, None)) is not None:
            warpgroup.clocks.acquire(lanes, own)
        if message:
            wide = order.device_wide
            _log(warpgroup, lanes, message, order.acquires and wide, order.implicit and wide)

    def pass_along(self, order: Order) -> None:
        """Lanes of one atomic that share a flag follow each other, by whole warps if they are many."""
        clocks, way = self._warpgroup.clocks, self._warpgroup.device.way
        for place in (place for place in self._places if len(place.rows) > 1):
            singly = [1 << lane for lane in self._lanes.index[place.rows].tolist()]
            clock = clocks.agents.blank()
            for bits in (singly if len(singly) <= WARP else lanes_of(sum(singly)).warps())[::way]:
                np.maximum(clock, clocks.release(lanes_of(bits), relaxed=not order.releases), out=clock)
                clocks.acquire(lanes_of(bits), clock)

    def _is_news(self, data: Array) -> bool:
        """Whether anything has been written since these lanes last ran this instruction."""
        warpgroup = self._warpgroup
        key = warpgroup.device.timeline.line, self._lanes.bits
        seen = self._addresses.tobytes() + data.tobytes(), sum(place.flag.version for place in self._places)
        before, warpgroup.last_polled[key] = warpgroup.last_polled.get(key, (b"", 0)), seen
        warpgroup.device.changes += before[0] != seen[0]
        return before != seen

    def publish(self, order: Order, *, polls: bool = False) -> None:
        """The lanes have written. With `polls`, a write of what was there is only a way of reading."""
        warpgroup, lanes, clocks = self._warpgroup, self._lanes, self._warpgroup.clocks
        events = warpgroup.access(lanes.index, Plane.EXECUTED, "write").events
        if order.releases and order.scope != "cta":
            clocks.widen(lanes)
        clock = clocks.release(lanes, relaxed=not order.releases)
        if order.releases and order.device_wide:
            clocks.agents.plane(clock, Plane.STORED_DEVICE)[:] = clocks.agents.plane(clock, Plane.STORED)
        learnt = (entry.clocks for entry in _imports(warpgroup, lanes))
        message = _merged({clocks.agents.cluster: clock}, *learnt)
        joined: dict[int, tuple[Message, Message]] = {}  # many addresses often hold the same message
        for place in self._places:
            flag, value = place.flag, place.region.peek(place.offset, self._width)
            if not place.before or place.before != flag.value:  # an ordinary store has come between
                flag.writes.clear()
            if not polls or value != place.before:
                flag.version += 1
                if place.before:
                    flag.writes.append(write := Write(events[place.rows], place.before, flag.message))
                    warpgroup.cluster.unfenced.append(write)
            old = flag.message or message
            if id(old) not in joined:
                joined[id(old)] = old, _merged(old, message)
            flag.message, flag.value = joined[id(old)][1], value
            for read, watcher in flag.watchers if value != place.before else ():
                if not clocks.knows(lanes.index[place.rows], read[None]).all():
                    watcher()
