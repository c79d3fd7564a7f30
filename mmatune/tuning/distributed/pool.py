"""The workers that there are: starting them, hearing from them, and replacing them."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import Self

from mmatune.errors import ToolError
from mmatune.runtime.footprint import NoRoomError
from mmatune.runtime.machine import Machine
from mmatune.tuning.distributed.messages import Link, LostError, Ready, Report, Setup
from mmatune.tuning.events import Listener, Notice

_START_LIMIT_S = 180
_STRAGGLER_S = 30  # a GPU that another job holds may never come, so the rest wait no longer for it
_LEAVE_S = 10
_STOP = object()


class Worker:
    """The coordinator's end of one. A thread waits on each, so that the coordinator waits on none."""

    def __init__(self, connect: Callable[[], Link], inbox: SimpleQueue[tuple["Worker", Report]]) -> None:
        self.connect, self.link = connect, connect()
        self.is_replacement = False
        self._outbox: SimpleQueue[object] = SimpleQueue()
        self.thread = threading.Thread(target=self._carry, args=[inbox], daemon=True)
        self.thread.start()

    def send(self, message: object) -> None:
        self._outbox.put(message)

    def stop(self) -> None:
        self.send(_STOP)
        self.link.kill()

    def _carry(self, inbox: SimpleQueue[tuple["Worker", Report]]) -> None:
        while (message := self._outbox.get()) is not _STOP:
            try:
                inbox.put((self, self.link.exchange(message)))
            except Exception as error:
                inbox.put((self, Report(error)))


class WorkerPool:
    """Every worker that is `ready` has a card of one model, or none has a card."""

    def __init__(self, setup: Setup, emit: Listener) -> None:
        self._setup, self._emit = setup, emit
        self._inbox: SimpleQueue[tuple[Worker, Report]] = SimpleQueue()
        self._ever_started: list[Worker] = []
        self._live: dict[Worker, Ready | None] = {}  # None until it has answered
        self._model, self._last_trouble, self._can_park = "", "", 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._ever_started:
            worker.stop()
        deadline = time.monotonic() + _LEAVE_S
        for worker in self._ever_started:
            worker.thread.join(max(deadline - time.monotonic(), 0))
            worker.link.close()

    @property
    def ready(self) -> dict[Worker, Ready]:
        return {worker: ready for worker, ready in self._live.items() if ready}

    def start(self, connects: Sequence[Callable[[], Link]]) -> Machine:
        """Start the workers, keep those with the commonest model of card, and return the machine of one."""
        for connect in connects:
            self._add(connect)
        answers = self._first_answers()
        machines = [each.subject.machine for each in answers.values() if isinstance(each.subject, Ready)]
        measuring = [machine for machine in machines if machine.device]
        for answer in () if measuring else answers.values():
            if isinstance(answer.subject, NoRoomError):
                raise answer.subject
        if not machines:
            troubles = (f"{each.link.name} cannot be used: {answers[each].subject}" for each in answers)
            raise ToolError(
                next(troubles, f"no worker started in {_START_LIMIT_S} s; are all the GPUs taken?")
            )
        counts = Counter(map(_model_of, machines))
        chosen = max(measuring or machines, key=lambda each: (counts[_model_of(each)], _model_of(each)))
        self._model, self._can_park = _model_of(chosen), len(connects) - 1
        for worker, answer in answers.items():
            self._admit(worker, answer)
        return chosen

    def _first_answers(self) -> dict[Worker, Report]:
        answers: dict[Worker, Report] = {}
        for_predictions = any(card.device is None for card in self._setup.cards)
        deadline = time.monotonic() + _START_LIMIT_S
        while len(answers) < len(self._live):
            try:
                worker, answer = self._inbox.get(timeout=max(deadline - time.monotonic(), 0))
            except Empty:
                break
            answers[worker] = answer
            # One with the wrong card is no reason to start.
            if isinstance(answer.subject, Ready) and (answer.subject.machine.device or for_predictions):
                deadline = min(deadline, time.monotonic() + _STRAGGLER_S)
        return answers

    def receive(self) -> tuple[Worker, Report] | None:
        """The next report of a worker that is ready. None means that a new one has tried to join."""
        try:
            if not self._live:
                raise Empty
            worker, report = self._inbox.get(timeout=None if self.ready else _START_LIMIT_S)
        except Empty:
            raise ToolError(
                f"no worker is left; {self._last_trouble}. Finished trials are saved, and the same command resumes"
            ) from None
        if worker in self.ready:
            return worker, report
        if worker in self._live:
            self._admit(worker, report)
        return None

    def stop(self, worker: Worker) -> None:
        del self._live[worker]
        worker.stop()

    def lose(self, worker: Worker, error: Exception) -> None:
        """One that died is replaced. One that says that it cannot go on, for a lost card perhaps, is not."""
        self._leave_out(worker, error)
        worker.stop()
        if isinstance(error, LostError):
            self._add(worker.connect).is_replacement = True

    def _add(self, connect: Callable[[], Link]) -> Worker:
        worker = Worker(connect, self._inbox)
        self._ever_started.append(worker)
        self._live[worker] = None
        worker.send(self._setup)
        return worker

    def _admit(self, worker: Worker, answer: Report) -> None:
        for notice in answer.notices:
            self._emit(notice)
        if not isinstance(ready := answer.subject, Ready):
            self._leave_out(worker, answer.subject)
        elif _model_of(ready.machine) == self._model:
            self._live[worker] = ready
            return
        elif card := ready.machine.device:
            self._leave_out(worker, f"cards of different models are never pooled, and it has {card.name}")
        else:
            self._leave_out(worker, ready.machine.why_predicted)
        # A replacement may land on a GPU that was left out. It stays there, so that the next lands elsewhere.
        if worker.is_replacement and self._can_park and not isinstance(answer.subject, LostError):
            self._can_park -= 1
            self._add(worker.connect).is_replacement = True
        else:
            worker.stop()

    def _leave_out(self, worker: Worker, why: object) -> None:
        fate = "was lost" if isinstance(why, LostError) else "is left out"
        self._last_trouble = f"{worker.link.name} {fate}: {why}"
        self._emit(Notice(self._last_trouble))
        del self._live[worker]


def _model_of(machine: Machine) -> str:
    return str(machine.device.model if machine.device else machine.gpu)
