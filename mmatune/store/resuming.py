"""The command that takes a stopped search further."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from mmatune.isa.gpus import GPUS
from mmatune.options import DEFAULT_SAMPLER, SAMPLERS
from mmatune.problem import Problem, parse_problem
from mmatune.store.database import StoredSearch
from mmatune.store.intents import Intent
from mmatune.store.invocation import Invocation
from mmatune.store.queries import Run
from mmatune.store.workloads import StoredWorkload
from mmatune.verify.samples import INPUTS

_OPTIONS = {"b": "--b-dtype", "out": "--out-dtype"}


@dataclass(frozen=True)
class Resume:
    """`words` follow `mmatune`. It runs in `folder`, if not here. `lacks` is what the user has to fill in."""

    words: tuple[str, ...]
    folder: str | None = None
    lacks: str | None = None

    def retrying(self) -> "Resume":
        flag = "--retry-failed"
        return self if flag in self.words else replace(self, words=(*self.words, flag))


def of_search(search: StoredSearch, run: Run, db: Path) -> Resume:
    """As it was typed. A search from Python or from `bench` has its settings spelt out."""
    if search.command:
        return _as_typed(search.command, db)
    has_files = run.inputs not in (None, *INPUTS)
    options = {
        "--gpu": run.target.gpu in GPUS and run.target.gpu,
        "--predict": not run.measured,
        "--set": run.pins,
        "--max-error": "inf" if run.max_error is None else repr(run.max_error),
        "--inputs": "A.npy,B.npy" if has_files else run.inputs,
        "--for": run.consumer,
        "--pdl": run.pdl,
        "--seed": run.seed,
        "--sampler": run.sampler in SAMPLERS and run.sampler != DEFAULT_SAMPLER and run.sampler,
    }
    given = {option: value for option, value in options.items() if value}
    words = "search", run.problem.shape, *_words(_describing(run.problem) | given), "--db", str(db)
    lacks = ["your own files for --inputs"] if has_files else []
    if run.sampler not in SAMPLERS:
        lacks.append(f"its {run.sampler.partition(':')[0]}, which only `tune` takes")
    return Resume(words, lacks=" and ".join(lacks) or None)


def of_workload(stored: StoredWorkload, db: Path) -> Resume:
    if stored.command:
        return _as_typed(stored.command, db)
    words = "search", "--shapes", stored.workload.source, "--db", str(db)
    return Resume(words, lacks="the other options that it had")


def of_intent(intent: Intent, db: Path) -> Resume:
    if intent.command:
        return _as_typed(intent.command, db)
    words = "search", intent.problem.shape, *_words(_describing(intent.problem)), "--db", str(db)
    return Resume(words, lacks="the other options that it had")


def _describing(problem: Problem) -> dict[str, object]:
    usual = parse_problem(problem.shape, problem.a)
    return {"--dtype": problem.a} | {
        _OPTIONS.get(field, f"--{field.replace('_', '-')}"): value
        for field in problem.__struct_fields__
        if (value := getattr(problem, field)) != getattr(usual, field)
    }


def _words(options: dict[str, object]) -> Iterator[str]:
    for option, value in options.items():
        yield from (option,) if value is True else (option, str(value))


def _as_typed(typed: Invocation, db: Path) -> Resume:
    """It is pointed at `db`, which may have been moved or copied since."""
    words, given = [], iter(typed.words)
    for word in given:
        if word == "--db":
            next(given, None)
        elif word != "--" and not word.startswith("--db="):
            words.append(word)
    if os.access(typed.folder, os.X_OK) and not Path().samefile(typed.folder):
        return Resume(("search", *words, "--db", str(db.absolute())), typed.folder)
    return Resume(("search", *words, "--db", str(db)))
