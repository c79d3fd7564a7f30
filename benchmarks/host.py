"""What the host does in a search on a card, with simulated times in the card's place.

python -m benchmarks.host

It prints the CPU seconds of this process and of ptxas and nvdisasm, as JSON. Nothing of the driver, the card's
worker process, its data, its checks or its timing is in them.
"""

import json
import resource
import tempfile
from collections.abc import Sequence
from functools import partial
from math import inf
from pathlib import Path

from benchmarks.simulation import MILD, SimulatedCard
from mmatune.config import Config
from mmatune.isa.gpus import GPUS, Residency
from mmatune.launch import Kernel
from mmatune.options import DEFAULT_TRIALS
from mmatune.problem import parse_problem
from mmatune.runtime.machine import Machine
from mmatune.runtime.values import Failure, Final, Timing
from mmatune.tuning.evaluators import OneCard
from mmatune.tuning.events import Event, TrialStarted
from mmatune.tuning.job import Budget, Job
from mmatune.tuning.request import SearchRequest
from mmatune.tuning.search import run_search
from mmatune.tuning.tuner import open_tuner

SHAPE, DTYPE, GPU = "4096x4096x4096", "bf16", GPUS["h100"]


class StandIn:
    """Answers at once, as a `Card` would in time. It listens to the search to know whose kernel it has."""

    def __init__(self, simulated: SimulatedCard) -> None:
        self._simulated, self._timings = simulated, dict[bytes, Timing]()
        self._config: Config | None = None

    def hear(self, event: Event) -> None:
        if isinstance(event, TrialStarted):
            self._config = event.config

    def residency(self) -> tuple[Residency, ...]:
        return GPU.residency

    def measure(self, kernel: Kernel, best_us: float | None) -> Timing | Failure:
        if (time_us := self._simulated.timed_us(self._config)) == inf:
            return Failure("fault", "simulated")
        self._timings[kernel.cubin] = Timing(time_us, 0.0, 1, 1)
        return self._timings[kernel.cubin]

    def final(self, kernels: Sequence[Kernel], baselines: Sequence[str]) -> Final:
        return Final([self._timings[kernel.cubin] for kernel in kernels], {}, {})


def main() -> None:
    request = SearchRequest(parse_problem(SHAPE, DTYPE), GPU, pdl=False)
    card = StandIn(SimulatedCard(request.space, [next(request.space.walk())], 0, MILD))
    with (
        tempfile.TemporaryDirectory() as folder,
        open_tuner([Machine(GPU)], Path(folder, "db"), card.hear) as tuner,
    ):
        tuner.card, tuner.new_evaluator = card, partial(OneCard, tuner.compilers, card)
        run_search(tuner, Job(request, Budget(DEFAULT_TRIALS), cublas=False))
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    print(json.dumps([usage.ru_utime + usage.ru_stime for usage in usages]))


if __name__ == "__main__":
    main()
