"""The pretend card: what a launch does to memory, and to a clock that has nothing to do with the host's."""

import dataclasses
import hashlib
import json
import os
import random
import signal
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from tests.stub_driver import shortcut
from tests.stub_driver.memory import Map, Memory
from tests.stub_driver.options import FOLDER_VARIABLE, RESULTS_VARIABLE, Options
from tests.stub_driver.status import Code, Hang, Refusal, require

BUS_BITS = 5120
_WAKE_US = 6  # what an idle stream loses before the host's next launch arrives


@dataclass(frozen=True)
class Call:
    """A launch, with its parameters copied as the driver copies them."""

    function: object
    grid: tuple
    block: tuple
    cluster: tuple
    shared_bytes: int
    params: tuple
    programmatic: bool = False


class Bound:
    """A call, with the allocations that its parameters point into."""

    def __init__(self, call, memory):
        self.call, self.programmatic = call, call.programmatic
        self.number = call.function.module.number
        self.time_us = call.function.module.default_time_us
        self.allocations = []
        shape = [self._without_address(raw, memory) for raw in call.params]
        geometry = call.grid, call.block, call.cluster, call.shared_bytes, call.programmatic
        # Equal for two launches that differ only in which copy of the data they use.
        self.key = (call.function.module.digest, call.function.name, geometry, *shape)

    def _without_address(self, raw, memory):
        tensor_map = Map.decode(raw)
        address = tensor_map.address if tensor_map else int.from_bytes(raw, "little")
        holder = memory.holder(address) if tensor_map or len(raw) == 8 else None
        if not holder:
            return raw
        if holder not in self.allocations:
            self.allocations.append(holder)
        place = self.allocations.index(holder), address - holder.address
        return place, tensor_map and dataclasses.replace(tensor_map, address=0)

    def contents(self):
        return tuple(allocation.digest for allocation in self.allocations)


@dataclass(frozen=True, eq=False)
class LibraryCall:
    """A library's launch. `call` does its work in Python."""

    call: object
    number: str
    allocations: list
    time_us: float
    programmatic: bool = False


class Gpu:
    def __init__(self):
        self.folder = Path(os.environ[FOLDER_VARIABLE])
        self.options = self.machine = msgspec.json.decode(
            (self.folder / "options.json").read_bytes(), type=Options
        )
        self.visible = list(range(self.options.devices))  # the cards' numbers, by ordinal
        if self.options.obeys_visible_devices and "CUDA_VISIBLE_DEVICES" in os.environ:
            self.visible = [int(word) for word in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if word]
        self.card = None
        self.memory = Memory(self.options.memory_bytes)
        self.clock_us = 0.0
        self.sticky = None
        self._log = os.open(self.folder / "log.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        self._results = {}
        self._cached = {}  # bytes of each allocation in L2, least recently used first
        self._cached_bytes = 0
        self._noise = random.Random(0)

    def open(self, ordinal):
        """The first card that a process opens is the one that it runs on."""
        card = self.visible[ordinal]
        require(not (self.folder / f"lost-{card}").exists(), "the card is lost", Code.DEVICE_UNAVAILABLE)
        if self.card is None:
            self.card, self.options = card, self.machine.of_card(card)
            self.memory.free_bytes = self.options.memory_bytes
            (self.folder / f"context-{card}-{os.getpid()}").touch()  # for NVML's list

    def log(self, call, **details):
        os.write(
            self._log,
            json.dumps({"call": call, "pid": os.getpid(), "card": self.card, **details}).encode() + b"\n",
        )

    def wake(self):
        self.clock_us += _WAKE_US

    def touch(self, allocation):
        """Move the allocation through L2, and return the microseconds that DRAM takes."""
        size = allocation.data.size
        hit = self._cached.pop(allocation.address, 0)
        self._cached[allocation.address] = size
        self._cached_bytes += size - hit
        while self._cached_bytes > self.options.l2_bytes:
            self._cached_bytes -= self._cached.pop(next(iter(self._cached)))
        return 0 if hit else size / (2 * self.options.memory_clock_khz * BUS_BITS / 8 / 1000)

    def run(self, launches, *, in_graph):
        """Run bound calls in order. A graph's later turns through the same buffers only take time."""
        try:
            for bound in {bound.call: bound for bound in launches}.values():
                if isinstance(bound, LibraryCall):
                    bound.call()
                else:
                    self._run(bound, in_graph)
        except Refusal as refusal:
            self.sticky = refusal
            raise
        elapsed_us = 0
        for bound in launches:
            elapsed_us += self.options.times_us.get(bound.number, bound.time_us)
            elapsed_us -= self.options.overlap_us * bound.programmatic
            elapsed_us += sum(map(self.touch, bound.allocations))
        self.clock_us += elapsed_us * max(1 + self._noise.gauss(0, self.options.noise), 0.1)

    def _run(self, bound, in_graph):
        module = bound.call.function.module
        require(module.loaded, "the kernel's module was unloaded", Code.LAUNCH_FAILED)
        live = all(self.memory.holder(allocation.address) for allocation in bound.allocations)
        require(live, "the kernel uses memory that was freed", Code.ILLEGAL_ADDRESS)
        fault = self.options.faults.get(module.number, "")
        fault = fault.removesuffix("-timed") if in_graph else fault
        require(fault != "fault", f"kernel {module.number} was told to fault", Code.ILLEGAL_ADDRESS)
        if fault == "hang":
            raise Hang(f"kernel {module.number} was told to hang")
        if fault == "lose-card":
            (self.folder / f"lost-{self.card}").touch()
        if fault == "kill-search":
            os.kill(os.getppid(), signal.SIGKILL)
        if fault in ("crash", "lose-card", "kill-search"):
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "repack-once" and "repack" in bound.call.function.name:
            module.repacks += 1
            fault = "no-write" if module.repacks > 1 else ""
        if fault == "stomp":
            for allocation in bound.allocations:
                allocation.write(0, np.zeros(16, np.uint8))
        elif fault != "no-write":
            for index, data, digest, changed in self._result(bound):
                allocation = bound.allocations[index]
                if allocation.digest != digest:
                    allocation.write(0, data, digest)
                _spoil(allocation, data, changed, fault)

    def _result(self, bound):
        """What the launch writes. Emulation is slow, so the same launch on the same bytes runs once."""
        key = bound.key, bound.contents()
        if key not in self._results:
            variety = [
                np.count_nonzero(np.bincount(allocation.data[: 2**20])) for allocation in bound.allocations
            ]
            self.log(
                "emulate", kernel=bound.call.function.module.number, distinct_bytes=list(map(int, variety))
            )
            writes = []
            is_large = shortcut.takes(bound.call, self.options.shortcut_above)
            results = shortcut.multiply(bound) if is_large else _emulate_once(bound, key, self.options.arch)
            for index, after in enumerate(results):
                allocation = bound.allocations[index]
                changed = np.flatnonzero(after != allocation.data)
                if changed.size:
                    allocation.write(0, after)
                    writes.append((index, after, allocation.digest, (changed[0], changed[-1] + 1)))
            self._results[key] = writes
            if not self.options.relaunch and len(writes) < 2:  # a changed workspace may change the result
                self._results.setdefault((bound.key, bound.contents()), writes)
        return self._results[key]


def _emulate_once(bound, key, arch):
    """Every allocation's bytes after the launch. They are kept on disk for the test run's other processes."""
    path = Path(os.environ[RESULTS_VARIABLE], hashlib.sha1(repr((key, arch)).encode()).hexdigest())
    if not path.exists():
        from tests.stub_driver.emulation import emulate  # slow to import, and often not needed

        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(b"".join(emulate(bound.call, bound.allocations, arch)))
        partial.replace(path)
    ends = np.cumsum([allocation.data.size for allocation in bound.allocations])
    return np.split(np.fromfile(path, np.uint8), ends)[:-1]


def _spoil(allocation, right, changed, fault):
    start, end = changed
    if fault == "overrun":
        allocation.write(end + 8, np.zeros(4, np.uint8))
    elif fault == "underrun":
        allocation.write(start - 12, np.zeros(4, np.uint8))
    elif fault == "wrong-last":
        allocation.write(end - 1, right[end - 1 : end] ^ 0x80)  # the sign, in any float type
