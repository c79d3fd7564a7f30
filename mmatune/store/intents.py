"""The table of intents: problems that a command has set out to search, kept until it ends or is killed."""

from collections.abc import Iterable

import msgspec

from mmatune.problem import Problem
from mmatune.store import invocation
from mmatune.store.database import Store, as_text, decode, now
from mmatune.store.invocation import Invocation


class Intent(msgspec.Struct, frozen=True):
    problem: Problem
    gpu: str
    since: str
    command: Invocation | None


def declare(store: Store, problems: Iterable[Problem], gpu: str) -> str:
    """Returns the time of it, by which `withdraw` knows these rows."""
    since, command = now(), invocation.current()
    rows = ([as_text(problem), gpu, since, command] for problem in problems)
    with store.writing() as db:
        db.conn.executemany("insert into intents (problem, gpu, since, command) values (?,?,?,?)", rows)
    return since


def withdraw(store: Store, since: str, *, fulfilled: bool) -> None:
    """Searches that were `fulfilled` also settle what earlier commands left of the same problems."""
    same = "(problem, gpu) in (select problem, gpu from intents where since = ?1) and since <= ?1"
    with store.writing() as db:
        db.execute(f"delete from intents where {same if fulfilled else 'since = ?1'}", [since])


def intents(store: Store) -> list[Intent]:
    """A file of an earlier release has no such table, and so no rows."""
    with store.reading() as db:
        return [
            Intent(
                decode(row["problem"], Problem),
                str(row["gpu"]),
                str(row["since"]),
                invocation.decoded(row["command"]),
            )
            for row in db.table("intents").rows
        ]
