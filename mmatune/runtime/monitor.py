"""Notices what would spoil a timing: a throttled clock, or another program on the card."""

import contextlib
import time
from collections.abc import Callable, Iterator

from mmatune.runtime.card_lock import count_workers
from mmatune.runtime.nvml import NvmlError, Sensors
from mmatune.runtime.values import Condition, ConditionKind, Device

_IDLE, _POWER_CAP = 0x1, 0x4
# The bit for a hardware slowdown comes with either of the two above it, which name its cause.
_SLOWDOWNS = {0x20 | 0x40: "thermal throttling", 0x80: "the power supply's brake", 0x8: "a hardware slowdown"}
_DROP = 0.9  # of the highest clock seen under load
_CENSUS_EVERY_S = 0.25


class Monitor:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._seen: dict[ConditionKind, Condition] = {}
        self._highest_mhz = self._foreign = 0
        self._counted_at = 0.0
        self._sensors: Sensors | None = None

    @contextlib.contextmanager
    def watching(self, report: Callable[[Condition], None]) -> Iterator[None]:
        """While the card's lock is held. Each kind of condition is reported once, at its end."""
        self._seen, self._foreign = {}, 0
        try:
            self._sensors = self._sensors or Sensors(self._device.uuid)
        except NvmlError as error:
            self._note("unwatched", f"throttling and other processes were not watched ({error})")
        self._count_processes()
        yield
        self._count_processes()
        for condition in self._seen.values():
            report(condition)

    def look(self) -> None:
        """Call it while timed work is queued: an idle card's clock says nothing."""
        if not self._sensors:
            return
        try:
            self._judge(*self._sensors.clock())
        except NvmlError as error:
            self._note("unwatched", f"throttling was not watched ({error})")
        if time.monotonic() - self._counted_at > _CENSUS_EVERY_S:
            self._count_processes()

    def _judge(self, mhz: int, reasons: int) -> None:
        clock = f"the SM clock at {mhz} of {self._device.clock_mhz:.0f} MHz"
        if cause := next((name for bits, name in _SLOWDOWNS.items() if reasons & bits), None):
            self._note("throttled", f"{cause} held {clock}")
        elif reasons & _POWER_CAP:
            self._note("capped", f"the power cap held {clock}, as is usual under a large GEMM")
        elif mhz < _DROP * self._highest_mhz and not reasons & _IDLE:
            self._note("slowed", f"the SM clock dropped from {self._highest_mhz} to {mhz} MHz")
        self._highest_mhz = max(self._highest_mhz, mhz)

    def _count_processes(self) -> None:
        """A container renumbers PIDs, so processes are counted and not named. mmatune's own wait for the lock."""
        if not self._sensors:
            return
        self._counted_at = time.monotonic()
        try:
            listed = self._sensors.processes()
        except NvmlError as error:
            self._note("unwatched", f"other processes were not watched ({error})")
            return
        if not listed:
            self._note("unwatched", "other processes were not watched (NVML hides even ours here)")
        foreign = max(listed - count_workers(self._device), 0)
        # It takes two sightings, since a worker that is ending ceases to be counted before it leaves the card.
        if count := min(foreign, self._foreign):
            who = "another process was" if count == 1 else f"{count} other processes were"
            self._note("shared", f"{who} on the card")
        self._foreign = foreign

    def _note(self, kind: ConditionKind, detail: str) -> None:
        self._seen.setdefault(kind, Condition(kind, detail))
