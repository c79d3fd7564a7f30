"""What a campaign is given."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

from mmatune.errors import MmatuneError, NoAnswerError
from mmatune.isa.gpus import Gpu
from mmatune.records import Result, Trial
from mmatune.runtime.footprint import NoRoomError
from mmatune.search.study import Budget
from mmatune.tune.request import SearchRequest

# What ends one job and says nothing of the next. Memory that was free at the start may have been taken since.
JOB_FAILURES = (NoAnswerError, NoRoomError)


@dataclass(frozen=True)
class Job:
    """The campaign sets `measured` for its watcher, since a cluster's cards need not be this machine's.

    `afresh` replaces a `budget` that counts on earlier trials, on a worker that cannot reuse them.
    """

    request: SearchRequest
    budget: Budget
    measured: bool = field(default=False, compare=False)
    afresh: Budget | None = None

    def request_for(self, gpu: Gpu) -> SearchRequest:
        return self.request if self.request.gpu == gpu else replace(self.request, gpu=gpu)


Watch = Callable[[Job], AbstractContextManager[Callable[[Trial], None]]]
OnFailure = Callable[[Job, MmatuneError], None]
OnWon = Callable[[Result], None]


def unwatched(_: Job) -> AbstractContextManager[Callable[[Trial], None]]:
    return nullcontext(lambda _: None)
