"""Databases of invented searches, with effects planted in their times. Nothing is assembled or run."""

import heapq
import math
import random

import msgspec
from msgspec.structs import asdict, replace

from mmatune.config import KNOBS, Config
from mmatune.problem import parse_problem
from mmatune.records import (
    Counts,
    CurvePoint,
    FrontPoint,
    Leader,
    Result,
    SearchKey,
    Span,
    Target,
    Trial,
    Use,
    Workload,
    WorkloadShape,
)
from mmatune.store import Store
from mmatune.store.queries import TimedTrials
from mmatune.store.workloads import save_workload

START = Config("wgmma", (64, 64, 16), (128, 64, 64), (8, 1), 64, None, 2)
CHOICES = {
    "stages": (2, 3, 4, 5), "swizzle": (64, 128), "cluster": ((1, 1), (2, 1), (1, 2)), "raster": ("m", "n"),
    "group": (1, 2, 4, 8, 16, 32), "l2_hint": ("none", "a", "b", "c"), "unroll": (1, 2, 3, 4, 6, 8),
    "in_flight": (0, 1, 2), "release": ("early", "late"), "prefetch": (True, False), "tile": (64, 128, 192, 256),
}  # fmt: skip
CARD = Target("h100", "sm_90a", "13.5", "NVIDIA H100 80GB HBM3", "580.65")
NO_CARD = Target("h100", "sm_90a", "13.5")


def planted_us(config):
    """The tile matters most, then stages, then the swizzle, and nothing else at all."""
    swizzle = 1 if config.swizzle == 128 else 1.06
    return 100 * (256 / config.tile[1]) ** 0.6 * (1 + 0.12 * (5 - config.stages)) * swizzle


def climb(count, noise=0.0, seed=0, cost=planted_us):
    """Trials as a search gives them: each is one step from one of the best so far, or from a recent one."""
    rng, trials, seen, best = random.Random(seed), [], set(), []
    config = START
    while len(trials) < count:
        if config not in seen:
            seen.add(config)
            time_us = cost(config) * math.exp(rng.gauss(0, noise))
            spread_us = 1.35 * noise * time_us if noise else None
            trials.append(Trial(config, "ok", time_us=time_us, spread_us=spread_us, rel_error=1e-5))
            best = heapq.nsmallest(3, [*best, trials[-1]], key=lambda trial: trial.time_us)
            config = rng.choice(best if rng.random() < 0.8 else trials).config
        knob = rng.choice(list(CHOICES))
        config = with_knob(config, knob, rng.choice(CHOICES[knob]))
    return trials


def with_knob(config, knob, value):
    """A tile is given by its N, and takes its instruction along."""
    step = {"tile": (128, value, 64), "instr": (64, value, 16)} if knob == "tile" else {knob: value}
    return replace(config, **step)


def history_of(trials):
    columns = ([getattr(trial, name) for trial in trials] for name in ("time_us", "spread_us", "config"))
    return TimedTrials(len(trials), range(1, len(trials) + 1), *columns)


def result_of(problem, target, trials):
    trials = [trial for trial in trials if trial.counts]
    timed = [trial for trial in trials if trial.time_us]
    best, measured = heapq.nsmallest(6, timed, key=lambda trial: trial.time_us), bool(target.device)
    tied = [measured and trial.time_us - best[0].time_us < best[0].spread_us / 2 for trial in best]
    leaders = tuple(
        Leader(
            t.config, t.time_us, t.spread_us, problem.flops / t.time_us / 1e6, 0.5, 1e-5, 168, 200_000,
            "memory" if rank == 3 else "tensor cores", f"An invented limit, number {rank}.", tie and sum(tied) > 1,
        )
        for rank, (t, tie) in enumerate(zip(best, tied, strict=True), 1)
    )  # fmt: skip
    won = best[0]
    front = (
        FrontPoint(replace(won.config, promote_k=64), won.time_us * 1.3, 0, False),
        FrontPoint(replace(won.config, promote_k=128), won.time_us * 1.1, 1e-6, measured),
        FrontPoint(won.config, won.time_us, 1e-5, measured),
    )
    return Result(
        problem, target, won.config, measured, won.time_us, 1e-5, "gpu" if measured else "emulator",
        Counts(len(trials), 0, 0, 0), leaders, max_error=1e-2, front=front,
    )  # fmt: skip


def add_search(
    db, trials, shape="4096x4096x4096", target=CARD, *, finished=True, code="0a1b", seed=0, **fields
):
    """Gives the search's id. Its trials go in at once, and it has no kernels. `fields` are its result's."""
    problem, measured = parse_problem(shape) if isinstance(shape, str) else shape, bool(target.device)
    generator = f"{code} for {fields['consumer']}" if "consumer" in fields else code
    with Store(db, create=True) as store, store.writing() as tables:
        search = store.begin(SearchKey(problem, target, measured, generator, False, "", 1e-2, None, seed))
        rows = [_row(trial) | {"search_id": search, "measured": measured} for trial in trials]
        if rows:
            names, places = '", "'.join(rows[0]), ", ".join("?" * len(rows[0]))
            sql = f'insert into trials ("{names}") values ({places})'
            tables.conn.executemany(sql, (tuple(row.values()) for row in rows))
        if finished:
            result = replace(result_of(problem, target, trials), **fields)
            text = msgspec.json.encode(result).decode()
            tables.execute("update searches set result = ? where id = ?", [text, search])
    return search


def add_range(db):
    """Two buckets: 20 µs at M = 16, and 200 µs at M = 4096."""
    whole = parse_problem("1..4096x4096x4096")
    trials = {16: Trial(START, "ok", time_us=20), 4096: Trial(START, "ok", time_us=200)}
    return add_search(
        db,
        [trials[4096]],
        whole,
        NO_CARD,
        buckets=tuple(result_of(whole.at(m), NO_CARD, [trial]) for m, trial in trials.items()),
        spans=(Span(1, 16, 0), Span(17, 4096, 1)),
        curve=tuple(CurvePoint(m, t.time_us, t.time_us, t.time_us / 2) for m, t in trials.items()),
        front=(),
    )


def add_workload(db, source, searches):
    """`searches` has an id for each name."""
    with Store(db, create=True) as store:
        shapes = tuple(
            WorkloadShape(store.search(search).problem, (Use(name, 32, None, source),), search=search)
            for name, search in searches.items()
        )
        save_workload(store, source, Workload(source, shapes, gpu="h100", measured=True))


def _row(trial):
    knobs = {k: KNOBS[k].format(v) if isinstance(v, tuple) else v for k, v in asdict(trial.config).items()}
    kept = {name: getattr(trial, name) for name in ("status", "time_us", "spread_us", "rel_error")}
    return kept | knobs | {"config": msgspec.json.encode(trial.config).decode()}
