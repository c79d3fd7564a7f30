"""Everything that only a card can settle, in one run: right, numerics, fast, record.

Each step has its own share of the time and appends a row to its CSV file as each item ends. A second
run skips the rows that are there, so a run that is cut short loses nothing.
"""

import csv
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from itertools import islice, product
from pathlib import Path

import msgspec
import numpy as np

from mmatune.api.bench import bench, fair_brief
from mmatune.api.cases import random_plans
from mmatune.api.doctor import examine
from mmatune.api.foreign import check_on_card
from mmatune.api.landscapes import sub_grid
from mmatune.api.machine import generator_digest
from mmatune.api.tuner import Tuner
from mmatune.errors import InputError, NoAnswerError
from mmatune.launch import Kernel
from mmatune.plan import Plan
from mmatune.problem import Problem, parse_problem
from mmatune.records import Target, to_json
from mmatune.runtime.card import Card
from mmatune.runtime.values import Failure
from mmatune.search.space import Space
from mmatune.search.study import Budget
from mmatune.verify.accuracy import INPUTS, Summation
from mmatune.verify.compare import random_inputs
from mmatune.verify.rehearsal import small_launch
from mmatune.verify.rules import INPUT_TYPES

Row = dict[str, object]

STEPS = {"right": 0.12, "numerics": 0.04, "fast": 0.44, "record": 0.40}  # shares of the time
_RIGHT_CASES = 128
_SANITIZED_CASES = 3
_LANDSCAPES = 6
_REPEAT_EVERY = 10  # configs of a landscape, of which one is timed twice to show the noise
_SHAPE_OVERHEAD_S = 5  # inputs, guesses and two finals, beside a shape's trials
_COLUMNS = (
    "shape", "a", "b", "out", "a_layout", "b_layout", "config", "case", "status",
    "time_us", "spread_us", "cublas_us", "cublas_spread_us", "detail",
)  # fmt: skip


class Provenance(msgspec.Struct, frozen=True):
    target: Target
    generator: str
    date: str
    commit: str | None
    doctor: dict[str, str]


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


@dataclass(frozen=True)
class Outcome:
    """`wrong` rows are faults to fix. Those that ptxas refused are done, but are not faults."""

    step: str
    done: int
    total: int
    wrong: list[dict[str, str]]


def choose_steps(names: Sequence[str], seconds: float) -> Iterator[tuple[str, float]]:
    """Each step with its seconds, worked out as it starts: time that one leaves goes to the rest."""
    for name in names:
        if name not in STEPS:
            raise InputError(f"unknown step {name!r}; the steps are {', '.join(STEPS)}")
    chosen, deadline = [step for step in STEPS if step in names or not names], time.monotonic() + seconds
    return (
        (step, (deadline - time.monotonic()) * STEPS[step] / sum(STEPS[later] for later in chosen[i:]))
        for i, step in enumerate(chosen)
    )


class Checklist:
    def __init__(self, tuner: Tuner, folder: Path, problems: Sequence[Problem]) -> None:
        tuner.machine.require_device("checklist")
        assert tuner.card
        self._tuner, self._folder, self._problems = tuner, folder, problems
        self._card: Card = tuner.card
        self._gpu = tuner.machine.gpu
        self._claim_folder()

    def _claim_folder(self) -> None:
        path, ours = self._folder / "machine.json", (self._tuner.machine.target, generator_digest(True))
        if not path.exists():
            doctor = {
                check.name: check.detail.split(" at ")[0] for check in examine() if check.name != "cache"
            }
            path.write_bytes(to_json(Provenance(*ours, f"{datetime.now(UTC):%Y-%m-%d}", _commit(), doctor)))
        try:
            theirs = msgspec.json.decode(path.read_bytes(), type=Provenance)
        except msgspec.DecodeError as error:
            raise InputError(f"cannot read {path}: {error}") from None
        if (theirs.target, theirs.generator) != ours:
            raise InputError(
                f"{self._folder} holds results of another card, driver, ptxas or code; give another --out"
            )

    def run(
        self, step: str, seconds: float, on_item: Callable[[int, int], None] = lambda *_: None
    ) -> Outcome:
        """Work on one step until it is done or its time is up. At least one item is done."""
        deadline, path = time.monotonic() + seconds, self._folder / f"{step}.csv"
        steps = {"right": self._right, "numerics": self._numerics, "fast": self._fast, "record": self._record}
        items, rows = list(steps[step]()), _read_rows(path)
        names = tuple(items[0].key)
        had = {tuple(row[name] for name in names) for row in rows}
        todo = [item for item in items if tuple(item.key.values()) not in had]
        done = len(items) - len(todo)
        for index, item in enumerate(todo):
            on_item(done, len(items))
            for ahead in todo[index : index + 2 * (os.cpu_count() or 1)]:
                if ahead.plan:
                    self._tuner.workshop.order(ahead.plan)
            _append(path, item.key | self._do(item, (deadline - time.monotonic()) / (len(todo) - index)))
            done += 1
            if time.monotonic() > deadline:
                break
        wrong = [row for row in _read_rows(path) if row["status"] not in ("ok", "refused")]
        return Outcome(step, done, len(items), wrong)

    def _do(self, item: Item, seconds: float) -> Row:
        if item.plan is None:
            return item.run(None, seconds)
        built = self._tuner.workshop.collect(item.plan)
        if built.report.rejection:
            return {"status": "refused", "detail": str(built.report.rejection)}
        return item.run(built.kernel, seconds)

    def _right(self) -> Iterator[Item]:
        """Random kernels on ragged shapes: all tiles through one CTA, then a grid of several."""

        def compared(ctas: int | None, plan: Plan, kernel: Kernel | None, _: float) -> Row:
            assert kernel
            outcome = check_on_card(self._card, Kernel(kernel.ptx, kernel.cubin, plan.launch(ctas)))
            if isinstance(outcome, Failure):
                return _failure(outcome)
            return {"status": "ok" if outcome.ok else "wrong", "detail": outcome.detail}

        plans = [
            plan.resized(*_extents(small_launch(plan).problem))
            for plan in islice(random_plans(self._gpu), _RIGHT_CASES)
        ]
        for plan in plans:
            yield Item(plan.problem, "one CTA", plan, partial(compared, 1, plan))
            yield Item(plan.problem, "whole grid", plan, partial(compared, None, plan))
        if shutil.which("compute-sanitizer"):
            for plan in plans[:_SANITIZED_CASES]:
                yield Item(plan.problem, "compute-sanitizer", plan, _sanitized)

    def _numerics(self) -> Iterator[Item]:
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

    def _fast(self) -> Iterator[Item]:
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
                "status": "ok",
                "time_us": result.time_us,
                "spread_us": result.leaders[0].spread_us,
                "cublas_us": cublas.time_us,
                "cublas_spread_us": cublas.spread_us,
                "detail": cublas.detail,
            }

        for problem in self._problems:
            yield Item(problem, "bench", None, partial(raced, problem))

    def _record(self) -> Iterator[Item]:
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


def _sanitized(kernel: Kernel | None, _: float) -> Row:
    assert kernel
    with tempfile.TemporaryDirectory(prefix="mmatune-") as folder:
        ptx, launch = Path(folder, "kernel.ptx"), Path(folder, "launch.json")
        ptx.write_text(kernel.ptx)
        launch.write_bytes(to_json(kernel.launch))
        tool = ["compute-sanitizer", "--target-processes", "all", "--error-exitcode", "9"]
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
    return {"status": "fault" if done.returncode else "ok", "detail": " ".join(done.stdout.split())[:300]}


def _commit() -> str | None:
    if not shutil.which("git"):
        return None
    command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None


def _read_rows(path: Path) -> list[dict[str, str]]:
    if not path.exists():
        return []
    with path.open(newline="") as file:
        reader = csv.DictReader(file)
        if tuple(reader.fieldnames or _COLUMNS) != _COLUMNS:
            raise InputError(f"{path} is not a file of this checklist; give another --out")
        return list(reader)


def _append(path: Path, row: Row) -> None:
    with path.open("a", newline="") as file:
        writer = csv.DictWriter(file, _COLUMNS, lineterminator="\n")
        if file.tell() == 0:
            writer.writeheader()
        writer.writerow({name: f"{v:.5g}" if isinstance(v, float) else v for name, v in row.items()})
