"""The tables, and the marks by which a file is known to hold them."""

from sqlite_utils import Database

from mmatune.config import KNOBS
from mmatune.errors import InputError

VERSION = 1
APPLICATION_ID = int.from_bytes(b"mmat")

_SEARCHES = {
    "id": int, "key": str, "context": str,
    "m": int, "n": int, "k": int,
    "a": str, "b": str, "acc": str, "out": str, "a_layout": str, "b_layout": str,
    "gpu": str, "arch": str, "ptxas": str, "device": str, "driver": str, "measured": int, "generator": str,
    "pdl": int, "pins": str, "max_error": float, "inputs": str, "seed": int,
    "started_at": str, "finished_at": str, "result": str,
}  # fmt: skip
_TRIALS = {
    "id": int, "search_id": int, "status": str, "reason": str, "detail": str,
    "measured": int, "time_us": float, "spread_us": float, "predicted_us": float, "rel_error": float,
    **{name: int if knob.example.isdigit() or "yes" in knob.words else str for name, knob in KNOBS.items()},
    "registers": int, "spill_bytes": int, "reused": int, "binary": str, "config": str, "created_at": str,
}  # fmt: skip
_FINALISTS = {
    "search_id": int, "rank": int, "measured": int, "time_us": float, "spread_us": float,
    "config": str, "ptx": str, "cubin": bytes, "launch": str,
}  # fmt: skip


def is_blank(db: Database) -> bool:
    return not _pragma(db, "application_id") and not db.table_names()


def create(db: Database) -> None:
    searches = [("search_id", "searches", "id")]
    db.table("searches").create(_SEARCHES, pk="id").create_index(["key"], unique=True).create_index(
        ["context"]
    )
    db.table("trials").create(_TRIALS, pk="id", foreign_keys=searches).create_index(
        ["search_id", "config"], unique=True
    )
    db.table("finalists").create(_FINALISTS, pk=("search_id", "rank"), foreign_keys=searches)
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    db.execute(f"PRAGMA user_version = {VERSION}")


def require_ours(db: Database, name: str) -> None:
    if _pragma(db, "application_id") != APPLICATION_ID:
        raise InputError(f"{name} is not an mmatune database; it was left as it is")
    if (version := _pragma(db, "user_version")) > VERSION:
        raise InputError(
            f"{name} has schema version {version} and this mmatune reads {VERSION}; upgrade mmatune"
        )


def _pragma(db: Database, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchone()[0])
