"""Device time: graphs of many launches between events."""

import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial

from mmatune.problem import Problem
from mmatune.runtime.buffers import MAX_SLOTS, Buffers
from mmatune.runtime.driver import CudaError, Event, Graph, Stream
from mmatune.runtime.footprint import touched_bytes
from mmatune.runtime.runnable import Runnable, UnavailableError
from mmatune.runtime.values import Device, Timing

# Long enough that starting a graph, a few microseconds, is a fraction of a percent of a sample.
_GRAPH_US = 1500
_SHORTEST_LAUNCH_US = 3
# One SM's FLOPs a clock, for 16-bit inputs and for f64. Only the order of magnitude matters here.
_RATES = {"sm_80": (2048, 128), "sm_90a": (4096, 256)}
_OTHER_RATES = (1024, 4)

FIRST_SAMPLES = 3
CUTOFF_RATIO = 1.15  # a candidate this much slower than the best gets no more samples
_CANDIDATE_US = 30_000
_FINAL_US = 3_000_000


def launches_per_graph(problem: Problem, device: Device, buffers: Buffers) -> int:
    """Whole passes over the slots. It depends on the problem alone, so all kernels are timed alike."""
    slots = len(buffers.slots)
    if buffers.flush_bytes:
        return slots  # a second pass would find its data in L2
    narrow, wide = _RATES.get(device.arch, _OTHER_RATES)
    flops_per_us = (wide if problem.a == "f64" else narrow) * device.sm_count * max(device.clock_mhz, 1)
    bytes_per_us = max(device.dram_bytes_per_s / 1e6, 1)
    floor_us = max(problem.flops / flops_per_us, touched_bytes(problem) / bytes_per_us, _SHORTEST_LAUNCH_US)
    return slots * min(math.ceil(_GRAPH_US / (floor_us * slots)), MAX_SLOTS // slots)


def further_samples(graph_us: float) -> int:
    """How many samples a promising candidate gets after its first few."""
    return min(max(round(_CANDIDATE_US / graph_us), 2), 18)


def final_rounds(round_us: float) -> int:
    return min(max(round(_FINAL_US / round_us), 7), 31)


def summarise(samples: Sequence[float], launches: int) -> Timing:
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return Timing(median, high - low, len(samples), launches)


def _enqueue(runnable: Runnable, buffers: Buffers, launches: int) -> None:
    for index in range(launches):
        runnable.enqueue(buffers.slots[index % len(buffers.slots)])


class Timer:
    def __init__(self, stream: Stream, under_load: Callable[[], None]) -> None:
        """`under_load` is called once a batch is queued, when the host's delays can reach no sample."""
        self._stream, self._under_load = stream, under_load
        self._events: list[tuple[Event, Event]] = []

    def capture(self, runnable: Runnable, buffers: Buffers, launches: int) -> Graph:
        return self._stream.capture(partial(_enqueue, runnable, buffers, launches))

    def overlaps(self, runnable: Runnable, buffers: Buffers) -> bool | None:
        """Whether its graph lets one call start under the last, or None if the driver will not say.

        A call of several kernels may have programmatic edges inside it, which two calls have twice.
        """
        enqueue = partial(_enqueue, runnable, buffers)
        try:
            one, two = (self._stream.programmatic_edges(partial(enqueue, calls)) for calls in (1, 2))
        except (CudaError, UnavailableError):
            return None
        return two > 2 * one

    def sample(self, graph: Graph, buffers: Buffers, launches: int, count: int) -> list[float]:
        """Microseconds a launch, from each of `count` replays.

        One untimed replay goes first. It warms the card up, and keeps it busy while the host queues the
        rest, so that no sample includes a wait for the host.
        """
        while len(self._events) < count:
            self._events.append((Event(), Event()))
        events = self._events[:count]
        self._stream.replay(graph)
        for start, stop in events:
            buffers.flush_l2()
            self._stream.record(start)
            self._stream.replay(graph)
            self._stream.record(stop)
        self._under_load()
        self._stream.wait()
        return [stop.microseconds_since(start) / launches for start, stop in events]
