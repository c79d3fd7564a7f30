"""A baseline is the fastest of its library's candidates that is right. The timings that rank them are not reported.

Each gets 5 samples, or 2 if it is over 1.15 times the best.
"""

import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

from mmatune.problem import Problem
from mmatune.runtime import driver
from mmatune.runtime.baselines.cublas import Cublas
from mmatune.runtime.baselines.cublaslt import CublasLt
from mmatune.runtime.baselines.grouped import Grouped
from mmatune.runtime.baselines.peers import DEQUANTISED, GROUPED, product_of, refusal_on
from mmatune.runtime.baselines.then_activation import ThenActivation
from mmatune.runtime.baselines.triton_gemm import TritonGemm
from mmatune.runtime.card_lock import locked
from mmatune.runtime.checking import check_single_launches
from mmatune.runtime.footprint import NoRoomError
from mmatune.runtime.harness import Entry, Harness, WrongResultError
from mmatune.runtime.problem_data import ProblemData
from mmatune.runtime.runnable import Runnable, UnavailableError
from mmatune.runtime.timer import CUTOFF_RATIO

# Each is set up for one problem. It has `notes`, and `candidates` by label, which it owns until `close`.
Library = Cublas | CublasLt | Grouped | ThenActivation | TritonGemm

_ROUNDS = 5
_ROUNDS_FOR_ALL = 2  # the first finds the card at idle clocks


def data_of(name: str, ours: ProblemData, arch: str) -> ProblemData:
    """What a baseline runs on, if it takes our problem. Call it without the card's lock."""
    if reason := refusal_on(arch, name, ours.problem):
        raise UnavailableError(reason)
    try:
        return ours.dequantised() if name.endswith(DEQUANTISED) else ours
    except NoRoomError as error:
        raise UnavailableError(f"the dequantised weights do not fit beside ours: {error}") from None


def load_baseline(entry: Entry, data: ProblemData) -> dict[str, str]:
    """Give the entry of a baseline what it is to run, and return the notes on that."""
    library = _open(entry, data)
    notes = dict(library.notes)
    if str(entry.who).endswith(DEQUANTISED):
        given = f"on weights that were dequantised to {data.problem.a} beforehand"
        notes["baseline"] = f"{notes.get('baseline', 'cuBLAS')}, {given}"
        notes["dequantised_rotation"] = data.notes["rotation"]
    if isinstance(library, Cublas | Grouped):  # the library does the choosing
        entry.runnable = library
        return notes
    return notes | {f"{entry.who}_choice": _choose(entry, library.candidates, data)}


def overlaps(harness: Harness, problem: Problem, baselines: tuple[str, ...]) -> bool:
    """Whether any candidate of these baselines uses programmatic dependent launch."""
    ours, found = harness.data_for(problem), False
    for name in baselines:
        entry = Entry(harness, name)
        with entry.blamed():
            data = data_of(name, ours, harness.device.arch)
        if entry.failure:
            continue
        with locked(harness.device), entry.cleanup, entry.blamed():
            candidates = _open(entry, data).candidates.values()
            found = found or any(harness.timer.overlaps(each, data.buffers) for each in candidates)
    return found


def _open(entry: Entry, data: ProblemData) -> Library:
    name, problem, slots = str(entry.who).removesuffix(DEQUANTISED), data.problem, data.buffers.slots
    stream, device = entry.harness.stream, entry.harness.device
    library: Library
    if name in GROUPED:
        library = Grouped(name, problem, slots, int(stream.handle), device.ordinal)
    elif name == "triton":
        library = TritonGemm(problem, stream, device)
    elif name == "cublaslt" and (product := product_of(name, problem)) != problem:
        library = ThenActivation(problem, product, slots[0], stream, device.arch)
    elif name == "cublaslt":
        library = CublasLt(problem, slots[0], stream)
    else:
        fast_accum = name == "cublas-fast-accum"
        library = Cublas(problem, slots, int(stream.handle), device.ordinal, fast_accum=fast_accum)
    entry.cleanup.callback(library.close)
    stream.wait()
    return library


def _choose(entry: Entry, candidates: Mapping[str, Runnable], data: ProblemData) -> str:
    """Make the fastest candidate that is right the entry's own, and say which it is."""
    labels, wrong = _fastest_first(entry, candidates, data), list[str]()
    for label in labels:
        entry.runnable = candidates[label]
        try:
            check_single_launches(entry, data)
        except WrongResultError as error:
            wrong.append(f"{label}: {error}")
            continue
        passed_over = f"; {len(wrong)} faster but wrong, such as {wrong[0]}" if wrong else ""
        return f"{label}; the best of {len(labels)} that ran, of {len(candidates)}{passed_over}"
    raise WrongResultError(f"every candidate is wrong; {wrong[0]}")


def _fastest_first(entry: Entry, candidates: Mapping[str, Runnable], data: ProblemData) -> list[str]:
    """The labels of those that run."""
    stream, timer = entry.harness.stream, entry.harness.timer
    graphs: dict[str, driver.Graph] = {}
    refusals = []

    def sample(label: str) -> float:
        with entry.time_limited("while being chosen"):
            return timer.sample(graphs[label], data.buffers, data.launches, 1)[0]

    with ExitStack() as cleanup:
        for label, candidate in candidates.items():
            try:
                candidate.enqueue(data.buffers.slots[0])  # it may load code, so this is not under the limit
                with entry.time_limited("while being chosen"):
                    stream.wait()
                graphs[label] = timer.capture(candidate, data.buffers, data.launches)
                cleanup.callback(graphs[label].destroy)
            except (UnavailableError, driver.CudaError) as error:
                if not stream.is_usable():
                    raise
                refusals.append(f"{label}: {error}")
        if not (labels := list(graphs)):
            raise UnavailableError(f"no candidate runs: {refusals[0] if refusals else 'none is offered'}")
        return [labels[index] for index in ranking([partial(sample, label) for label in labels])]


def ranking(samplers: Sequence[Callable[[], float]]) -> list[int]:
    """Indices, fastest first. Samples are interleaved, so that a drifting clock favours no candidate."""
    samples: list[list[float]] = [[] for _ in samplers]
    kept = list(range(len(samplers)))
    for rounds in range(1, _ROUNDS + 1):
        for index in kept:
            samples[index].append(samplers[index]())
        kept.reverse()
        if rounds == _ROUNDS_FOR_ALL:
            best = min(map(min, samples))
            kept = [index for index in kept if min(samples[index]) <= CUTOFF_RATIO * best]
    return sorted(range(len(samplers)), key=lambda i: (i not in kept, statistics.median(samples[i])))
