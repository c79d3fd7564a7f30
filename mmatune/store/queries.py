"""What reports ask of the database, in one pass each. A file of schema 1 has every column that is named here."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf

import msgspec

from mmatune.config import Config
from mmatune.problem import Problem
from mmatune.records import Target
from mmatune.store.database import Store, StoredSearch


class Run(msgspec.Struct, frozen=True):
    """A search in one row. Until it has finished, `time_us` and `config` are the best so far, if any."""

    id: int
    problem: Problem
    target: Target
    measured: bool
    consumer: str | None
    code: str  # a digest of the code that made its kernels, and timed or predicted them
    pins: str
    max_error: float | None
    inputs: str | None
    pdl: bool
    seed: int
    sampler: str
    started_at: str
    finished: bool
    trials: int
    time_us: float | None
    spread_us: float | None
    config: Config | None

    @property
    def kind(self) -> str:
        return "measured" if self.measured else "predicted"


@dataclass(frozen=True)
class TimedTrials:
    """The trials of one search that have a time, as columns. `numbers` count the `total` that used budget."""

    total: int
    numbers: Sequence[int]
    times_us: Sequence[float]
    spreads_us: Sequence[float | None]
    configs: Sequence[Config]


@dataclass(frozen=True)
class Later:
    """The trials that a search has had since it last finished."""

    count: int
    winner_failed: bool


_COUNTED = "status in ('ok', 'failed')"
# Beside min(), SQLite takes a bare column from the row that has the minimum.
_TALLIES = f"""
    select search_id, count(*), min(time_us), id from trials not indexed
    where {_COUNTED} and search_id in (select id from searches where result is null) group by search_id
"""
# The index is in the order of the configs' text. Past this many trials, a pass over the table beats jumping about.
_LARGE = "select 1 from trials where search_id = ? limit 1 offset 5000"
_TRIAL = "select spread_us, config from trials where id = ?"
_SETTINGS = """
    select id, gpu, arch, ptxas, device, driver, generator, pins, max_error, inputs, pdl, seed, started_at
    from searches
"""
_LATER = f"""
    select s.id, count(*), max(t.status = 'failed' and t.config = f.config)
    from searches s cross join trials t on t.search_id = s.id
    left join finalists f on f.search_id = s.id and f.rank = 1
    where s.started_at > s.finished_at and t.created_at > s.finished_at and {_COUNTED} group by s.id
"""
_CONFIG = msgspec.json.Decoder(Config)


def runs(store: Store, searches: Sequence[StoredSearch]) -> list[Run]:
    with store.reading() as db:
        settings = {row["id"]: row for row in db.query(_SETTINGS)}
        unfinished = any(search.result is None for search in searches)
        tallies = {search_id: rest for search_id, *rest in (db.execute(_TALLIES) if unfinished else ())}

        def run(search: StoredSearch) -> Run:
            row, result = settings[search.id], search.result
            trials, time_us, best = tallies.get(search.id, (0, None, None))
            spread_us, config = None, None
            if result:
                trials = result.trials.new + result.trials.reused
                time_us, config = result.time_us, result.config
                spread_us = result.leaders[0].spread_us if result.leaders else None
            elif search.problem.m_min:  # its trials are at many M
                time_us = None
            elif time_us:
                spread_us, text = db.execute(_TRIAL, [best]).fetchone()
                config = _CONFIG.decode(text)
            code, _, consumer = row["generator"].partition(" for ")
            return Run(
                id=search.id,
                problem=search.problem,
                target=Target(*(row[name] for name in ("gpu", "arch", "ptxas", "device", "driver"))),
                measured=search.measured,
                consumer=(result.consumer if result else None) or consumer or None,
                code=code,
                pins=row["pins"],
                max_error=row["max_error"] if row["max_error"] != inf else None,
                inputs=row["inputs"],
                pdl=bool(row["pdl"]),
                seed=row["seed"],
                sampler=search.sampler,
                started_at=row["started_at"],
                finished=result is not None,
                trials=trials,
                time_us=time_us,
                spread_us=spread_us,
                config=config,
            )

        return [run(search) for search in searches]


def has_a_time(store: Store, search_id: int) -> bool:
    """Whether any of its trials does. A range has no best time until it has finished."""
    with store.reading() as db:
        return bool(
            db.execute(
                "select 1 from trials where search_id = ? and status = 'ok' limit 1", [search_id]
            ).fetchone()
        )


def later_trials(store: Store) -> dict[int, Later]:
    """By id, for each search that finished, was run again, and has new trials that no final has followed."""
    with store.reading() as db:
        return {search_id: Later(count, bool(failed)) for search_id, count, failed in db.execute(_LATER)}


def history(store: Store, search_id: int) -> TimedTrials:
    with _uncollected():
        with store.reading() as db:
            table = "trials not indexed" if db.execute(_LARGE, [search_id]).fetchone() else "trials"
            columns = "time_us, spread_us, cast(config as blob)"
            sql = f"select {columns} from {table} where search_id = ? and {_COUNTED} order by id"
            rows = db.execute(sql, [search_id]).fetchall()
            timed = [row for row in rows if row[0]]
            configs = [_CONFIG.decode(row[2]) for row in timed]
        numbers = [number for number, row in enumerate(rows, 1) if row[0]]
        return TimedTrials(len(rows), numbers, [row[0] for row in timed], [row[1] for row in timed], configs)


@contextmanager
def _uncollected() -> Iterator[None]:
    """Rows hold no cycles, and looking for them among so many only slows the reading."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
