"""One search's trials on several cards at once."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue

from mmatune.config import Config
from mmatune.launch import Kernel
from mmatune.records import Trial
from mmatune.runtime.pool import Pool
from mmatune.search.model import Constants
from mmatune.tune.compiler_pool import CompilerPool
from mmatune.tune.request import SearchRequest
from mmatune.tune.trials import Trials


class SpreadTrials(Trials):
    """`prepare` starts a whole trial, and `evaluate` gives the next to end, whichever config it is asked for.

    So a trial is recorded as it ends, and a kernel that hangs holds up only its own card.
    """

    def __init__(
        self,
        request: SearchRequest,
        compilers: CompilerPool,
        pool: Pool,
        constants: Constants,
        known: Sequence[Trial],
        threads: ThreadPoolExecutor,
    ) -> None:
        super().__init__(request, compilers, pool, constants, known)
        self._threads = threads
        self._ended: SimpleQueue[Future[Trial]] = SimpleQueue()
        self._started: set[Future[Trial]] = set()

    def prepare(self, config: Config) -> None:
        super().prepare(config)
        self._started.add(future := self._threads.submit(super().evaluate, config))
        future.add_done_callback(self._ended.put)

    def evaluate(self, config: Config) -> Trial:
        return self._next().result()

    def assemble(self, trial: Trial) -> tuple[Trial, Kernel]:
        trial, kernel = super().assemble(trial)
        if self._started and trial.status == "ok":
            self.note(trial)  # it stands for its binary before it is timed, since a twin may be under way
        return trial, kernel

    def remaining(self) -> Iterator[Trial]:
        """The trials that were under way when the time ran out."""
        for future in self._started:
            future.cancel()
        while self._started:
            if not (future := self._next()).cancelled():
                yield future.result()

    def _next(self) -> Future[Trial]:
        self._started.remove(future := self._ended.get())
        return future
