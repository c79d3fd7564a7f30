"""The items of each step: right, numerics, fast and record."""

import random
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, product
from pathlib import Path

import numpy as np

from mmatune.api.bench import bench, fair_brief
from mmatune.api.cases import random_plans
from mmatune.api.checklist.rows import Row
from mmatune.api.foreign import check_on_card
from mmatune.api.landscapes import sub_grid
from mmatune.api.tuner import Tuner
from mmatune.errors import NoAnswerError
from mmatune.launch import Kernel
from mmatune.plan import Plan
from mmatune.problem import Problem, parse_problem
from mmatune.records import to_json
from mmatune.runtime.values import Failure
from mmatune.search.space import Space
from mmatune.search.study import Budget
from mmatune.verify.accuracy import INPUTS, Summation
from mmatune.verify.compare import random_inputs
from mmatune.verify.rehearsal import small_launch
from mmatune.verify.rules import INPUT_TYPES

UNCOMPARED = "uncompared"  # the status of a shape for which cuBLAS could not be timed

_RIGHT_CASES = 128
_SANITIZED_CASES = 3
_LANDSCAPES = 6
_REPEAT_EVERY = 10  # configs of a landscape, of which one is timed twice to show the noise
_SHAPE_OVERHEAD_S = 8  # two finals, the peers and the emulator, beside a shape's trials


@dataclass(frozen=True)
class Item:
    """One row to be had. `plan` is assembled ahead; `run` is given the seconds that it may spend."""

    problem: Problem
    case: str
    plan: Plan | None
    run: Callable[[Kernel | None, float], Row]

    @property
    def key(self) -> Row:
        p = self.problem
        key: Row = {
            "shape": p.shape,
            "a": p.a,
            "b": p.b,
            "out": p.out,
            "a_layout": p.a_layout,
            "b_layout": p.b_layout,
        }
        return key | {"case": self.case} | ({"config": str(self.plan.config)} if self.plan else {})


class Steps:
    def __init__(self, tuner: Tuner, folder: Path, problems: Sequence[Problem]) -> None:
        assert tuner.card
        self._tuner, self._card, self._gpu = tuner, tuner.card, tuner.machine.gpu
        self._folder, self._problems = folder, problems

    def right(self) -> Iterator[Item]:
        """Random kernels on ragged shapes: all tiles through one cluster, then a grid of several."""

        def compared(clusters: int | None, plan: Plan, kernel: Kernel | None, _: float) -> Row:
            assert kernel
            outcome = check_on_card(self._card, Kernel(kernel.ptx, kernel.cubin, plan.launch(clusters)))
            if isinstance(outcome, Failure):
                return _failure(outcome)
            return {"status": "ok" if outcome.ok else "wrong", "detail": outcome.detail}

        plans = [
            plan.resized(*_extents(small_launch(plan).problem))
            for plan in islice(random_plans(self._gpu), _RIGHT_CASES)
        ]
        for plan in plans:
            yield Item(plan.problem, "one cluster", plan, partial(compared, 1, plan))
            yield Item(plan.problem, "whole grid", plan, partial(compared, None, plan))
        if shutil.which("compute-sanitizer"):
            for plan in plans[:_SANITIZED_CASES]:
                yield Item(plan.problem, "compute-sanitizer", plan, sanitized)

    def numerics(self) -> Iterator[Item]:
        def compared(plan: Plan, inputs: str, kernel: Kernel | None, _: float) -> Row:
            assert kernel
            a, b = random_inputs(plan.problem, 0, inputs)
            output = self._card.run(kernel, a, b)
            if isinstance(output, Failure):
                return _failure(output)
            summation = Summation.of(plan)
            differing = np.count_nonzero(
                output != summation.product(a.astype(np.float64), b.astype(np.float64).T)
            )
            detail = f"{differing} of {output.size} elements differ from the model"
            return {"status": "wrong" if differing else "ok", "detail": detail}

        for dtype, promote_k, inputs in product(INPUT_TYPES, (None, 32, 128, 512), INPUTS):
            problem = parse_problem("64x64x2064", dtype, out_dtype="f32")
            space = Space(problem, self._gpu, {"tile": (64, 64, 128), "promote_k": promote_k})
            plan = space.plan(next(space.walk()))
            yield Item(problem, inputs, plan, partial(compared, plan, inputs))

    def fast(self) -> Iterator[Item]:
        def raced(problem: Problem, _: Kernel | None, seconds: float) -> Row:
            budget = Budget(seconds=max(seconds - _SHAPE_OVERHEAD_S, seconds / 2))
            try:
                result = bench(self._tuner, fair_brief(problem, self._gpu), budget)
            except NoAnswerError as error:
                return {"status": "failed", "detail": str(error)}
            (self._folder / f"bench-{problem.shape}-{problem.a}.json").write_bytes(to_json(result))
            cublas = result.baselines[0]
            return {
                "config": str(result.config),
                "status": "ok" if cublas.time_us else UNCOMPARED,
                "time_us": result.time_us,
                "spread_us": result.leaders[0].spread_us,
                "cublas_us": cublas.time_us,
                "cublas_spread_us": cublas.spread_us,
                "detail": cublas.detail,
            }

        for problem in self._problems:
            yield Item(problem, "bench", None, partial(raced, problem))

    def record(self) -> Iterator[Item]:
        def timed(kernel: Kernel | None, _: float) -> Row:
            assert kernel
            timing = self._card.measure(kernel)
            if isinstance(timing, Failure):
                return _failure(timing)
            return {"status": "ok", "time_us": timing.time_us, "spread_us": timing.spread_us}

        for problem in self._problems[:_LANDSCAPES]:
            plans = sub_grid(problem, self._gpu)
            random.Random(0).shuffle(plans)  # so that a card warming up favours no corner of the grid
            for case, chosen in (("first", plans), ("again", plans[::_REPEAT_EVERY])):
                yield from (Item(problem, case, plan, timed) for plan in chosen)


def _extents(problem: Problem) -> tuple[int, int, int]:
    return problem.m, problem.n, problem.k


def _failure(failure: Failure) -> Row:
    return {"status": failure.kind, "detail": failure.detail}


def sanitized(kernel: Kernel | None, _: float) -> Row:
    assert kernel
    with tempfile.TemporaryDirectory(prefix="mmatune-") as folder:
        ptx, launch = Path(folder, "kernel.ptx"), Path(folder, "launch.json")
        ptx.write_text(kernel.ptx)
        launch.write_bytes(to_json(kernel.launch))
        # The bindings ask the driver for every function that they know, and each refusal would count as an error.
        tool = ["compute-sanitizer", "--target-processes=all", "--report-api-errors=no", "--error-exitcode=9"]
        try:
            done = subprocess.run(
                [*tool, sys.executable, "-m", "mmatune", "run", "--once", ptx, launch],
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                timeout=30,
            )
        except subprocess.TimeoutExpired as error:
            return {"status": "timeout", "detail": f"compute-sanitizer took over {error.timeout} s"}
    return {"status": "fault" if done.returncode else "ok", "detail": " ".join(done.stdout.split())[-300:]}
