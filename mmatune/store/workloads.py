"""The table of workloads. Each row is one `search --shapes`, as far as it has got."""

from collections.abc import Collection
from typing import Any

import msgspec

from mmatune.problem import Problem
from mmatune.records import Workload
from mmatune.store import invocation
from mmatune.store.database import Store, as_text, decode, now
from mmatune.store.invocation import Invocation


class StoredWorkload(msgspec.Struct, frozen=True):
    """`waiting` are the shapes that its last run had yet to search, though they may have an earlier run's winner."""

    workload: Workload
    updated_at: str
    waiting: frozenset[Problem]
    command: Invocation | None


def save_workload(store: Store, key: str, workload: Workload, waiting: Collection[Problem] = ()) -> None:
    """Add a workload, or replace the one that has the same key."""
    row = {
        "key": key,
        "source": workload.source,
        "updated_at": now(),
        "workload": as_text(workload),
        "waiting": as_text(list(waiting)),
        "command": invocation.current(),
    }
    with store.writing() as db:
        db.table("workloads").insert(row, replace=True)


def load_workload(store: Store, key: str) -> Workload | None:
    with store.reading() as db:
        rows = db.table("workloads").rows_where("key = ?", [key])
        return next((_stored(row).workload for row in rows), None)


def stored_workloads(store: Store) -> list[StoredWorkload]:
    """The last to be saved is at the end. A file of schema 1 has no such table, and so no rows."""
    with store.reading() as db:
        return [_stored(row) for row in db.table("workloads").rows_where(order_by="updated_at")]


def _stored(row: dict[str, Any]) -> StoredWorkload:
    waiting = decode(row.get("waiting") or "[]", frozenset[Problem])
    command = invocation.decoded(row.get("command"))
    return StoredWorkload(decode(row["workload"], Workload), row["updated_at"], waiting, command)
