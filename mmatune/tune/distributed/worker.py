"""A hand: runs the searches that it is given, with the foreman's database for its own."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar, cast

from mmatune.errors import MmatuneError, ToolError
from mmatune.records import Trial
from mmatune.runtime.machine import find_machine
from mmatune.store import Store
from mmatune.tune.distributed.messages import Assignment, Hire, Ready, Report, StoreCall, Trying, Won
from mmatune.tune.tuner import Tuner

_Item = TypeVar("_Item")
_Subject = Ready | StoreCall | Trying | Won | MmatuneError


class _RemoteStore:
    def __init__(self, ask: Callable[[StoreCall], object]) -> None:
        self._ask = ask

    def __getattr__(self, method: str) -> Callable[..., object]:
        return lambda *arguments, **keywords: self._ask(StoreCall(method, arguments, keywords))


def work(hire: Hire, exchange: Callable[[Report], Any]) -> None:
    """Goes on until the process is killed, or the hand is of no more use and has said why."""
    trials: SimpleQueue[Trial] = SimpleQueue()
    notices: SimpleQueue[str] = SimpleQueue()

    def ask(subject: _Subject) -> Any:
        return exchange(Report(_drained(trials), _drained(notices), subject))

    def search(tuner: Tuner, job: Assignment) -> Won | MmatuneError:
        try:
            with ExitStack() as stack:
                request = job.request
                if files := hire.inputs.get(request.inputs or ""):
                    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="mmatune-"))
                    request = replace(request, inputs=_unpacked(files, Path(folder)))
                won = tuner.tune(
                    request,
                    job.budget,
                    cublas=job.cublas,
                    retry_failed=job.retry_failed,
                    first=job.first,
                    on_trial=trials.put,
                    on_try=lambda config: ask(Trying(config)),
                )
        except MmatuneError as error:
            return error
        return Won(*won)

    try:
        first, *rest = hire.cards or [find_machine(hire.wanted)]
        with Tuner(
            first,
            cast(Store, _RemoteStore(ask)),
            seed=hire.seed,
            kernel_limit_s=hire.kernel_limit_s,
            more_cards=[card.device for card in rest if card.device],
            tell=notices.put,
        ) as tuner:
            tuner.require_room(hire.problems)
            job = ask(Ready(first, first.target))
            while True:
                job = ask(search(tuner, job))
    except MmatuneError as error:
        ask(error)
    except Exception as error:  # a fault of ours, or of this machine's, must not be recorded as a trial's
        ask(ToolError(f"it failed: {type(error).__name__}: {error}"))


def _drained(queue: SimpleQueue[_Item]) -> tuple[_Item, ...]:
    return tuple(queue.get() for _ in range(queue.qsize()))


def _unpacked(files: list[tuple[str, bytes]], folder: Path) -> str:
    """They keep their names, which a result's notes give."""
    paths = [folder / str(index) / name for index, (name, _) in enumerate(files)]
    for path, (_, data) in zip(paths, files, strict=True):
        path.parent.mkdir()
        path.write_bytes(data)
    return ",".join(map(str, paths))
