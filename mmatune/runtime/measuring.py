"""Timing one trial, and a final: several kernels and baselines, interleaved on the same data."""

import random
from collections.abc import Mapping

from msgspec.structs import replace

from mmatune.launch import Kernel
from mmatune.problem import Problem
from mmatune.runtime import timer
from mmatune.runtime.baselines.choosing import data_of, load_baseline
from mmatune.runtime.checking import check_after_timing, check_single_launches, poison
from mmatune.runtime.harness import Entry, Harness
from mmatune.runtime.problem_data import ProblemData
from mmatune.runtime.protocol import Who
from mmatune.runtime.values import Failure, Timing

_WARM_UP_ROUNDS = 3


def measure(harness: Harness, kernel: Kernel, best_us: float | None) -> Timing | Failure:
    data, entry, is_slow = harness.data_for(kernel.launch.problem), Entry(harness, 0), False
    with harness.timing(), entry.blamed():
        entry.load(kernel)
        _check_and_capture(entry, data)
        poison(entry, data.buffers, data.buffers.slots)
        entry.samples += entry.sample(data, timer.FIRST_SAMPLES)
        fastest = min(entry.samples)
        is_slow = best_us is not None and fastest > timer.CUTOFF_RATIO * best_us
        if not is_slow:
            entry.samples += entry.sample(data, timer.further_samples(fastest * data.launches))
            check_after_timing(entry, data)
    entry.cleanup.close()
    return entry.outcome(data.launches, stopped_early=is_slow)


def final(
    harness: Harness, problem: Problem, kernels: dict[int, Kernel], baselines: tuple[str, ...]
) -> tuple[dict[Who, Timing | Failure], dict[str, str]]:
    data = harness.data_for(problem)
    ours = {index: Entry(harness, index) for index in kernels}
    theirs = [Entry(harness, name) for name in baselines]
    notes = {"driver": harness.device.driver, **data.notes}
    residency: list[str] = []
    inputs: dict[Who, ProblemData] = dict.fromkeys((*kernels, *baselines), data)
    for entry in theirs:
        with entry.blamed():
            inputs[entry.who] = data_of(str(entry.who), data, harness.device.arch)
    with harness.timing():
        for index, entry in ours.items():
            with entry.blamed():
                residency.append(entry.load(kernels[index]).residency(harness.device.sm_count))
                _check_and_capture(entry, data)
                seen = harness.timer.overlaps(entry.runnable, data.buffers)
                entry.overlapped = kernels[index].launch.programmatic if seen is None else seen
        for entry in _unfailed(theirs):
            with entry.blamed():
                notes |= load_baseline(entry, its := inputs[entry.who])
                _check_and_capture(entry, its)
                entry.overlapped = harness.timer.overlaps(entry.runnable, its.buffers)
        # A kernel that overlaps its launches is also timed without, for the baselines that do not.
        overlapping = [index for index, entry in ours.items() if entry.overlapped and not entry.failure]
        all_overlap = all(entry.overlapped for entry in _unfailed(theirs))
        serial = {} if all_overlap else {index: Entry(harness, index) for index in overlapping}
        for index, entry in serial.items():
            with entry.blamed():
                entry.load(kernels[index], serial=True)
                _check_and_capture(entry, data)
        entries = [*ours.values(), *theirs, *serial.values()]
        notes["residency"] = "; ".join(dict.fromkeys(residency))
        notes["regime"] = _interleave(entries, inputs, data.launches, random.Random(harness.seed))
        for entry in _unfailed(entries):
            with entry.blamed():
                its = inputs[entry.who]
                poison(entry, its.buffers, its.buffers.slots[-1:])
                entry.sample(its, 0)
                check_after_timing(entry, its)
    for entry in entries:
        entry.cleanup.close()
    outcomes = {entry.who: entry.outcome(inputs[entry.who].launches) for entry in (*ours.values(), *theirs)}
    for index, entry in serial.items():
        own, other = outcomes[index], entry.outcome(data.launches)
        if isinstance(own, Timing):
            outcomes[index] = replace(own, serial_us=other.time_us) if isinstance(other, Timing) else other
    return outcomes, notes


def _check_and_capture(entry: Entry, data: ProblemData) -> None:
    check_single_launches(entry, data)
    entry.graph = entry.harness.timer.capture(entry.runnable, data.buffers, data.launches)
    entry.cleanup.callback(entry.graph.destroy)


def _interleave(
    entries: list[Entry], inputs: Mapping[Who, ProblemData], launches: int, shuffler: random.Random
) -> str:
    """Each round gives every entry one sample, in a new order. Returns a description of the run."""

    def sample_rounds(count: int) -> None:
        for _ in range(count):
            shuffler.shuffle(order := _unfailed(entries))
            for entry in order:
                with entry.blamed():
                    entry.samples += entry.sample(inputs[entry.who], 1)

    sample_rounds(_WARM_UP_ROUNDS)
    # A sample takes two replays, of which the second is timed.
    round_us = sum(2 * inputs[entry.who].launches * min(entry.samples) for entry in _unfailed(entries))
    if not round_us:
        return "nothing was timed"
    for entry in entries:
        entry.samples.clear()
    sample_rounds(rounds := timer.final_rounds(round_us))
    return (
        f"{rounds} shuffled rounds of graphs of {launches} launches, after {_WARM_UP_ROUNDS} "
        f"to warm up: {(rounds + _WARM_UP_ROUNDS) * round_us / 1e6:.2g} s of load, with clocks left free"
    )


def _unfailed(entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if not entry.failure]
