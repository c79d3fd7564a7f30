"""What the worker does with a request: check, then time."""

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from mmatune.isa.gpus import Residency
from mmatune.isa.types import TYPES
from mmatune.launch import Kernel
from mmatune.problem import Problem
from mmatune.runtime import driver, timer
from mmatune.runtime.baselines.cublas import Cublas
from mmatune.runtime.baselines.cublaslt import CublasLt
from mmatune.runtime.baselines.preselection import ranking
from mmatune.runtime.baselines.triton_gemm import TritonGemm
from mmatune.runtime.buffers import Buffers, Slot
from mmatune.runtime.card_lock import take_seat, turn_on
from mmatune.runtime.check import Dataset, misplaced
from mmatune.runtime.contenders import Candidate, Contender, LoadedKernel, Menu, UnavailableError, first_line
from mmatune.runtime.monitor import Monitor
from mmatune.runtime.protocol import Lost, Status, Who
from mmatune.runtime.utilities import Utilities
from mmatune.runtime.values import Condition, Device, Failure, Timing
from mmatune.runtime.workload import Workload
from mmatune.verify.operands import to_memory
from mmatune.verify.probes import ON_A_PROBE

_WARM_UP_ROUNDS = 3


class ContextLostError(Exception):
    """A sticky error. The process is of no more use."""

    def __init__(self, lost: Lost) -> None:
        self.lost = lost


class _WrongError(Exception):
    pass


@dataclass
class _Entry:
    """A contender's way through one request."""

    who: Who
    contender: Contender = field(init=False)
    graph: driver.Graph = field(init=False)
    samples: list[float] = field(default_factory=list)
    overlapped: bool | None = None
    failure: Failure | None = None
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def enter(self, contender: Contender) -> None:
        self.contender = contender
        self.cleanup.callback(contender.close)

    def outcome(self, launches: int, *, stopped_early: bool = False) -> Timing | Failure:
        if self.failure:
            return self.failure
        timing = timer.summarise(self.samples, launches)
        return replace(timing, stopped_early=stopped_early, overlapped=self.overlapped)

    def scratch_damage(self) -> str | None:
        return next(filter(None, (memory.guard_damage() for memory in self.contender.scratch)), None)

    def poison(self, buffers: Buffers, slots: list[Slot]) -> None:
        """Leave nothing of an earlier launch that could make the next ones look right."""
        for slot in slots:
            buffers.poison(slot)
        for memory in self.contender.scratch:
            memory.forget()


class Bench:
    """`report` tells the parent whose work is on the card, so that it can blame a hang or a crash."""

    def __init__(self, device: Device, seed: int, report: Callable[[Status | Condition], None]) -> None:
        take_seat(device)
        driver.initialise()
        driver.enter_context(device.ordinal)
        self._device = device
        self._seed = seed % 2**64
        self._report = report
        self._stream = driver.Stream()
        self._monitor = Monitor(device)
        self._timer = timer.Timer(self._stream, self._monitor.look)
        self._utilities = Utilities(device, self._stream)
        self._workload: Workload | None = None

    def measure(self, kernel: Kernel, best_us: float | None) -> Timing | Failure:
        work = self._prepare(kernel.launch.problem)
        entry = _Entry(0)
        loser = False
        with turn_on(self._device), self._monitor.watching(self._report), self._blaming(entry):
            entry.enter(LoadedKernel(kernel, self._stream))
            self._qualify(entry, work)
            entry.poison(work.buffers, work.buffers.slots)
            entry.samples += self._sample(entry, work, timer.FIRST_SAMPLES)
            fastest = min(entry.samples)
            loser = best_us is not None and fastest > timer.LOSER_RATIO * best_us
            if not loser:
                entry.samples += self._sample(entry, work, timer.further_samples(fastest * work.launches))
                self._recheck(entry, work)
        entry.cleanup.close()
        return entry.outcome(work.launches, stopped_early=loser)

    def final(
        self, problem: Problem, kernels: dict[int, Kernel], baselines: tuple[str, ...]
    ) -> tuple[dict[Who, Timing | Failure], dict[str, str]]:
        work = self._prepare(problem)
        ours, theirs = list(map(_Entry, kernels)), list(map(_Entry, baselines))
        notes = {"driver": self._device.driver, **work.notes}
        residency: list[str] = []
        with turn_on(self._device), self._monitor.watching(self._report):
            for entry, kernel in zip(ours, kernels.values(), strict=True):
                with self._blaming(entry):
                    entry.enter(loaded := LoadedKernel(kernel, self._stream))
                    residency.append(loaded.residency(self._device.sm_count))
                    self._qualify(entry, work)
                    seen = self._timer.overlaps(loaded, work.buffers)
                    entry.overlapped = kernel.launch.programmatic if seen is None else seen
            for entry, name in zip(theirs, baselines, strict=True):
                with self._blaming(entry):
                    notes |= self._enter_baseline(entry, name, work)
                    self._qualify(entry, work)
                    entry.overlapped = self._timer.overlaps(entry.contender, work.buffers)
            # A kernel that overlaps its launches is also timed without, for the baselines that do not.
            serial: dict[Who, _Entry] = {}
            if not all(entry.overlapped for entry in _standing(theirs)):
                for entry, kernel in zip(ours, kernels.values(), strict=True):
                    if entry.overlapped and not entry.failure:
                        with self._blaming(twin := serial.setdefault(entry.who, _Entry(entry.who))):
                            twin.enter(LoadedKernel(kernel, self._stream, serial=True))
                            self._qualify(twin, work)
            entries = [*ours, *theirs, *serial.values()]
            notes["residency"] = "; ".join(dict.fromkeys(residency))
            notes["regime"] = self._interleave(entries, work)
            for entry in _standing(entries):
                with self._blaming(entry):
                    entry.poison(work.buffers, work.buffers.slots[-1:])
                    self._sample(entry, work, 0)
                    self._recheck(entry, work)
        for entry in entries:
            entry.cleanup.close()
        outcomes = {entry.who: entry.outcome(work.launches) for entry in (*ours, *theirs)}
        for who, twin in serial.items():
            own, other = outcomes[who], twin.outcome(work.launches)
            if isinstance(own, Timing):
                outcomes[who] = replace(own, serial_us=other.time_us) if isinstance(other, Timing) else other
        return outcomes, notes

    def overlaps(self, problem: Problem, baselines: tuple[str, ...]) -> bool:
        """Whether any of these libraries' ways of doing the problem uses programmatic dependent launch."""
        work, found = self._prepare(problem), False
        for name in baselines:
            entry = _Entry(name)
            with turn_on(self._device), entry.cleanup, self._blaming(entry):
                if menu := self._menu(name, work):
                    entry.cleanup.callback(menu.close)
                    contenders = [candidate.contender for candidate in menu.candidates]
                else:
                    entry.enter(self._library(name, work))
                    contenders = [entry.contender]
                found = found or any(self._timer.overlaps(each, work.buffers) for each in contenders)
        return found

    def residency(self) -> tuple[Residency, ...]:
        return tuple(self._utilities.residency())

    def run(self, kernel: Kernel, operands: Mapping[str, NDArray[Any]]) -> NDArray[Any] | Failure:
        problem = kernel.launch.problem
        padded = np.empty(
            (problem.batch * problem.m, problem.tensor("c").leading), TYPES[problem.out].storage
        )
        entry = _Entry(0)
        with turn_on(self._device):
            buffers = Buffers(problem, self._stream, 0)
            entry.cleanup.callback(buffers.free)
            (slot,) = buffers.slots
            for tensor in problem.inputs:
                self._stream.upload(slot.address(tensor), to_memory(problem, tensor, operands[tensor]))
            with self._blaming(entry):
                entry.enter(LoadedKernel(kernel, self._stream))
                self._launch_once(entry, buffers, slot)
                self._stream.download(padded, slot.c)
                damage = buffers.guard_damage(slot) or entry.scratch_damage()
                if flaw := damage or misplaced(problem, padded):
                    raise _WrongError(flaw)
        entry.cleanup.close()
        return entry.failure or padded[:, : problem.n].reshape(problem.batch, problem.m, problem.n)

    def free_bytes(self) -> int:
        """With the last problem's memory given back."""
        if self._workload:
            self._workload.free()
            self._workload = None
        return driver.free_memory()

    def _prepare(self, problem: Problem) -> Workload:
        if not self._workload or self._workload.problem != problem:
            self.free_bytes()
            self._workload = Workload(problem, self._device, self._seed, self._stream, self._utilities)
        return self._workload

    def _enter_baseline(self, entry: _Entry, name: str, work: Workload) -> dict[str, str]:
        """Returns the notes on it."""
        if menu := self._menu(name, work):
            entry.cleanup.callback(menu.close)
            return {name: menu.description, f"{name}_choice": self._choose(entry, menu.candidates, work)}
        entry.enter(library := self._library(name, work))
        return library.notes

    def _library(self, name: str, work: Workload) -> Cublas:
        stream, fast_accum = int(self._stream.handle), name == "cublas-fast-accum"
        library = Cublas(
            work.problem, work.buffers.slots, stream, self._device.ordinal, fast_accum=fast_accum
        )
        self._stream.wait()
        return library

    def _menu(self, name: str, work: Workload) -> Menu | None:
        problem = work.problem
        if name == "cublaslt":
            return CublasLt(problem, work.buffers.slots[0], self._stream)
        return TritonGemm(problem, self._stream, self._device) if name == "triton" else None

    def _choose(self, entry: _Entry, candidates: list[Candidate], work: Workload) -> str:
        """Make the fastest candidate that is right the entry's contender, and say which it is."""
        first = work.buffers.slots[0]
        runners: list[tuple[Candidate, driver.Graph]] = []
        refusals = []
        with contextlib.ExitStack() as graphs:
            for candidate in candidates:
                try:
                    candidate.contender.enqueue(first)  # it may load code, so this is not under the limit
                    with self._time_limited(entry, "while being chosen"):
                        self._stream.wait()
                    graph = self._timer.capture(candidate.contender, work.buffers, work.launches)
                except (UnavailableError, driver.CudaError) as error:
                    if not self._stream.is_usable():
                        raise
                    refusals.append(f"{candidate.label}: {error}")
                    continue
                graphs.callback(graph.destroy)
                runners.append((candidate, graph))
            if not runners:
                raise UnavailableError(f"no candidate runs: {refusals[0] if refusals else 'none is offered'}")
            order = ranking([partial(self._preliminary, entry, graph, work) for _, graph in runners])
        wrong = []
        for candidate in (runners[index][0] for index in order):
            entry.contender = candidate.contender
            try:
                self._try_out(entry, work)
            except _WrongError as error:
                wrong.append(f"{candidate.label}: {error}")
                continue
            passed_over = f"; {len(wrong)} faster but wrong, such as {wrong[0]}" if wrong else ""
            return (
                f"{candidate.label}; the best of {len(runners)} that ran, of {len(candidates)}{passed_over}"
            )
        raise _WrongError(f"every candidate is wrong; {wrong[0]}")

    def _preliminary(self, entry: _Entry, graph: driver.Graph, work: Workload) -> float:
        with self._time_limited(entry, "while being chosen"):
            return self._timer.sample(graph, work.buffers, work.launches, 1)[0]

    def _qualify(self, entry: _Entry, work: Workload) -> None:
        """Check single launches, and only then build the graph."""
        self._try_out(entry, work)
        entry.graph = self._timer.capture(entry.contender, work.buffers, work.launches)
        entry.cleanup.callback(entry.graph.destroy)

    def _launch_once(self, entry: _Entry, buffers: Buffers, slot: Slot) -> None:
        entry.poison(buffers, [slot])
        with self._time_limited(entry, "while being checked"):
            entry.contender.enqueue(slot)
            self._stream.wait()

    def _try_out(self, entry: _Entry, work: Workload) -> None:
        first = work.buffers.slots[0]
        self._launch_once(entry, work.buffers, first)
        self._check(entry, work, work.timed, first)
        self._probe(entry, work, work.probes, first)

    def _check(self, entry: _Entry, work: Workload, data: Dataset, slot: Slot, when: str = "") -> None:
        if flaw := entry.scratch_damage() or work.buffers.guard_damage(slot) or data.flaw(slot):
            raise _WrongError(when + flaw)

    def _probe(self, entry: _Entry, work: Workload, probes: list[Dataset], slot: Slot) -> None:
        """Other inputs also show stale partial sums, which are right for the inputs that they came from."""
        when = "in a later launch on the same workspace, " * bool(entry.contender.scratch) + ON_A_PROBE
        try:
            for probe in probes:
                probe.write(slot)
                self._launch_once(entry, work.buffers, slot)
                self._check(entry, work, probe, slot, when)
        finally:
            if self._stream.is_usable():
                work.timed.write(slot)

    def _recheck(self, entry: _Entry, work: Workload) -> None:
        """Check what the timed launches left in the last slot, and that they left the workspace usable."""
        last = work.buffers.slots[-1]
        self._check(entry, work, work.timed, last, "after repeated launches, ")
        if entry.contender.scratch:
            self._probe(entry, work, work.probes[:1], last)

    def _sample(self, entry: _Entry, work: Workload, count: int) -> list[float]:
        with self._time_limited(entry, "while being timed"):
            return self._timer.sample(entry.graph, work.buffers, work.launches, count)

    def _interleave(self, entries: list[_Entry], work: Workload) -> str:
        """Each round gives every contender one sample, in a new order. Returns a description of the run."""
        shuffler = random.Random(self._seed)

        def play_round() -> None:
            order = _standing(entries)
            shuffler.shuffle(order)
            for entry in order:
                with self._blaming(entry):
                    entry.samples += self._sample(entry, work, 1)

        for _ in range(_WARM_UP_ROUNDS):
            play_round()
        # A turn is two replays, of which the second is timed.
        round_us = sum(2 * work.launches * min(entry.samples) for entry in _standing(entries))
        if not round_us:
            return "nothing was timed"
        for entry in entries:
            entry.samples.clear()
        rounds = timer.final_rounds(round_us)
        for _ in range(rounds):
            play_round()
        return (
            f"{rounds} shuffled rounds of graphs of {work.launches} launches, after {_WARM_UP_ROUNDS} "
            f"to warm up: {(rounds + _WARM_UP_ROUNDS) * round_us / 1e6:.2g} s of load, with clocks left free"
        )

    @contextlib.contextmanager
    def _time_limited(self, entry: _Entry, running: str) -> Iterator[None]:
        self._report(Status(entry.who, running))
        try:
            yield
        except driver.CudaError as error:
            error.add_note(running)
            raise
        finally:
            self._report(Status(entry.who))

    @contextlib.contextmanager
    def _blaming(self, entry: _Entry) -> Iterator[None]:
        """Turn whatever goes wrong inside into the entry's failure."""
        self._report(Status(entry.who))
        try:
            yield
        except _WrongError as error:
            entry.failure = Failure("wrong", str(error))
        except UnavailableError as error:
            entry.failure = Failure("unavailable", str(error))
        except driver.CudaError as error:
            entry.failure = Failure("fault", " ".join([str(error), *getattr(error, "__notes__", [])]))
        except Exception as error:
            if isinstance(entry.who, int):
                raise
            # A surprise from a library must not cost our own kernels their times.
            entry.failure = Failure("unavailable", f"{type(error).__name__}: {first_line(error)}")
        if entry.failure and not self._stream.is_usable():
            raise ContextLostError(Lost(entry.who, Failure("fault", entry.failure.detail)))
        self._report(Status(None))
        if entry.failure and entry.failure.kind == "wrong" and self._workload:
            self._workload.restore()  # its stray writes may have hit them


def _standing(entries: list[_Entry]) -> list[_Entry]:
    return [entry for entry in entries if not entry.failure]
