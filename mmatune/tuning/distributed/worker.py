"""A worker: runs the jobs that it is sent, reads the coordinator's database, and sends back every event."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any, cast

from mmatune.errors import MmatuneError, ToolError
from mmatune.runtime.machine import find_machine
from mmatune.store import Store
from mmatune.tuning.distributed.messages import Ready, Report, Setup, StoreCall, Subject
from mmatune.tuning.events import Event, Notice, Won
from mmatune.tuning.job import Job
from mmatune.tuning.search import run_search
from mmatune.tuning.tuner import Tuner


class _RemoteStore:
    def __init__(self, ask: Callable[[StoreCall], object]) -> None:
        self._ask = ask

    def __getattr__(self, method: str) -> Callable[..., object]:
        return lambda *arguments: self._ask(StoreCall(method, arguments))


def work(setup: Setup, exchange: Callable[[Report], Any]) -> None:
    """Goes on until the process is killed, or the worker is of no more use and has said why."""
    notices: SimpleQueue[Notice] = SimpleQueue()

    def ask(subject: Subject) -> Any:
        return exchange(Report(subject, tuple(notices.get() for _ in range(notices.qsize()))))

    def emit(event: Event) -> None:
        if isinstance(event, Notice):  # another thread may not speak out of turn
            notices.put(event)
        elif not isinstance(event, Won):  # which is sent below, since its reply is the next job
            ask(event)

    try:
        cards = setup.cards or (find_machine(setup.wanted),)
        store = cast(Store, _RemoteStore(ask))
        with Tuner(cards, store, emit, setup.seed, setup.kernel_limit_s, setup.sampler) as tuner:
            tuner.require_room(setup.problems)
            job = ask(Ready(tuner.machine, tuner.machine.target))
            while True:
                job = ask(_outcome(tuner, job, setup.inputs.get(job.request.inputs)))
    except MmatuneError as error:
        ask(error)
    except Exception as error:  # a fault of ours, or of this machine's, must not be recorded as a trial's
        ask(ToolError(f"it failed: {type(error).__name__}: {error}"))


def _outcome(tuner: Tuner, job: Job, files: list[tuple[str, bytes]] | None) -> Won | MmatuneError:
    try:
        with ExitStack() as stack:
            if files:
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="mmatune-"))
                job = replace(job, request=replace(job.request, inputs=_unpacked(files, Path(folder))))
            return run_search(tuner, job)
    except MmatuneError as error:
        return error


def _unpacked(files: list[tuple[str, bytes]], folder: Path) -> str:
    """They keep their names, which a result's notes give."""
    paths = [folder / str(index) / name for index, (name, _) in enumerate(files)]
    for path, (_, data) in zip(paths, files, strict=True):
        path.parent.mkdir()
        path.write_bytes(data)
    return ",".join(map(str, paths))
