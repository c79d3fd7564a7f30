"""Many searches, on the cards that there are."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from mmatune.errors import InputError, ToolError, notice
from mmatune.launch import Kernel
from mmatune.records import Result
from mmatune.runtime.machine import Machine
from mmatune.runtime.selection import choose_cards
from mmatune.store import Store
from mmatune.tune.distributed.cluster import connected, packed_inputs
from mmatune.tune.distributed.coordinator import Foreman
from mmatune.tune.distributed.local import LocalLink
from mmatune.tune.distributed.messages import Hire, Link
from mmatune.tune.distributed.pool import Crew
from mmatune.tune.jobs import JOB_FAILURES, Job, OnFailure, OnWon, Watch, unwatched
from mmatune.tune.tuner import Tuner

__all__ = ["Campaign", "Job", "Watch", "unwatched"]

_Winners = Iterator[tuple[Result, Kernel]]


@dataclass(frozen=True)
class Campaign:
    """`devices` is "all" or a list of local ordinals, and `ray` is a cluster's address."""

    machine: Machine
    db: Path
    seed: int = 0
    kernel_limit_s: float = 10
    cublas: bool = True
    retry_failed: bool = False
    devices: str | None = None
    ray: str | None = None

    def __post_init__(self) -> None:
        if self.devices is not None and self.ray is not None:
            raise InputError(
                "--devices is for this machine's cards, and --ray uses a cluster's; give one of them"
            )

    @cached_property
    def cards(self) -> list[Machine]:
        """Those of this machine that the searches run on. A cluster's are not known until its workers start."""
        return [self.machine] if self.devices is None else choose_cards(self.machine, self.devices, notice)

    def run(
        self,
        jobs: Sequence[Job],
        watch: Watch = unwatched,
        on_failure: OnFailure | None = None,
        on_won: OnWon = lambda _: None,
    ) -> _Winners:
        """Each job's winner, in the order of the jobs. With `on_failure`, a job with no answer is left out.

        `on_won` hears of each winner as soon as it is stored, which may be long before its turn.
        """
        if not jobs:
            return
        if self.ray is not None:
            yield from self._on_cluster(self.ray, jobs, watch, on_failure, on_won)
            return
        cards = self.cards
        if (hands := min(len(cards), len(jobs))) == 1:
            yield from self._in_turn(cards, jobs, watch, on_failure, on_won)
        else:
            connects = [partial(LocalLink, cards[first::hands]) for first in range(hands)]
            yield from self._side_by_side(self._hire(jobs), connects, jobs, watch, on_failure, on_won)

    def _in_turn(
        self,
        cards: Sequence[Machine],
        jobs: Sequence[Job],
        watch: Watch,
        on_failure: OnFailure | None,
        on_won: OnWon,
    ) -> _Winners:
        machine, more = cards[0], [card.device for card in cards[1:] if card.device]
        requests = [job.request_for(machine.gpu) for job in jobs]
        with Tuner(
            machine, self.db, seed=self.seed, kernel_limit_s=self.kernel_limit_s, more_cards=more
        ) as tuner:
            tuner.require_room([request.problem for request in requests])
            for job, request in zip(jobs, requests, strict=True):
                try:
                    with watch(replace(job, measured=machine.device is not None)) as on_trial:
                        won = tuner.tune(
                            request,
                            job.budget,
                            cublas=self.cublas,
                            retry_failed=self.retry_failed,
                            on_trial=on_trial,
                        )
                except JOB_FAILURES as error:
                    if on_failure is None:
                        raise
                    on_failure(job, error)
                else:
                    on_won(won[0])
                    yield won

    def _on_cluster(
        self, address: str, jobs: Sequence[Job], watch: Watch, on_failure: OnFailure | None, on_won: OnWon
    ) -> _Winners:
        hire = replace(self._hire(jobs), inputs=packed_inputs(job.request.inputs for job in jobs))
        with connected(address) as cluster:
            if cluster.gpus and not self.machine.predict:
                connects = [partial(cluster.link, gpu=True)] * cluster.gpus
            elif cluster.cpus:
                why = "a prediction was asked for" if self.machine.predict else "the Ray cluster has no GPU"
                hire = replace(hire, cards=(Machine(self.machine.gpu, why_predicted=why),))
                connects = [partial(cluster.link, gpu=False)] * min(cluster.cpus, len(jobs))
            else:
                raise ToolError(f"the Ray cluster at {address} offers no GPU and no CPU")
            yield from self._side_by_side(hire, connects, jobs, watch, on_failure, on_won)

    def _hire(self, jobs: Sequence[Job]) -> Hire:
        problems = tuple(job.request.problem for job in jobs)
        return Hire((), self.machine.wanted, problems, self.seed, self.kernel_limit_s, {})

    def _side_by_side(
        self,
        hire: Hire,
        connects: Sequence[Callable[[], Link]],
        jobs: Sequence[Job],
        watch: Watch,
        on_failure: OnFailure | None,
        on_won: OnWon,
    ) -> _Winners:
        with Store(self.db, create=True) as store, Crew(hire, connects, notice) as crew:
            crew.muster()
            machine = crew.model.machine
            for job in jobs:  # the workers' card may not have a job's types, or the room
                job.request_for(machine.gpu)
            if self.ray is not None:
                workers = f"{len(crew.ready)} Ray worker{'s' * (len(crew.ready) > 1)}"
                times = (
                    f"measured on {machine.device.name}"
                    if machine.device
                    else f"predicted: {machine.why_predicted}"
                )
                notice(f"using {workers}; times are {times}")
            foreman = Foreman(crew, store, notice, on_won, cublas=self.cublas, retry_failed=self.retry_failed)
            yield from foreman.run(jobs, watch, on_failure)
