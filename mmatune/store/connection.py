"""A database file: opening it, sharing it with other processes, and saying what is wrong with it.

It keeps SQLite's rollback journal. A write-ahead log would not work on a network disk, and a file with one
cannot be read in a read-only folder.
"""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Self

import msgspec
from sqlite_utils import Database

from mmatune.errors import InputError, StorageError, notice
from mmatune.store import schema

LOCK_WAIT_S = 300
_QUIET_WAIT_S = 10
_TRY_S = 1  # SQLite is deaf to Ctrl-C while it waits


class Connection:
    """Only `create=True` makes or upgrades a file. One that is not ours, or is damaged, is left alone."""

    def __init__(self, path: Path, *, create: bool = False) -> None:
        self._path, self._mutex = path, threading.RLock()
        with self._reporting():
            if path.is_dir():
                raise StorageError(f"the database {path} is a folder; name a file")
            if not create and not path.exists():
                raise InputError(f"there is no database at {path}; run `mmatune search` first, or give --db")
            if not path.parent.is_dir():
                raise StorageError(f"cannot make the database {path}: there is no folder {path.parent}")
            # An absolute path keeps a file named ":memory:" a file.
            self._db = _connect(path.absolute())
        try:
            self._open(create)
        except BaseException:
            self.close()
            raise

    def _open(self, create: bool) -> None:
        with self.reading() as db:
            blank = schema.is_blank(db)
            if not blank:
                schema.require_ours(db, self._path)
            self._require_whole(thorough=create)
        if create:
            with self._transaction(write=True) as db:
                if schema.is_blank(db):
                    schema.create(db)
                schema.require_ours(db, self._path)
                schema.upgrade(db)
        elif blank:  # a search was killed as it made the file, or is making it now
            self.close()
            self._db = _connect(":memory:")
            schema.create(self._db)

    def close(self) -> None:
        with self._mutex:
            self._db.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_whole(self, thorough: bool) -> None:
        """SQLite takes a last page that was cut short for one that ends in zeros, and writes on past damage."""
        pages, size = (self._db.execute(f"PRAGMA page_{what}").fetchone()[0] for what in ("count", "size"))
        # It reads a file of one byte as an empty one.
        if (nbytes := self._path.stat().st_size) < pages * size or (nbytes and not pages):
            raise self._damaged("it was cut short")
        if thorough and (flaw := self._db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise self._damaged(flaw.splitlines()[-1])

    def reading(self) -> AbstractContextManager[Database]:
        """The tables as they stand at one moment. Keep the block short, since writers wait for it."""
        return self._transaction(write=False)

    @contextmanager
    def writing(self) -> Iterator[Database]:
        """The tables, for changes that are all kept or all dropped."""
        with self._transaction(write=True) as db:
            schema.require_ours(db, self._path)  # a newer mmatune may have upgraded the file meanwhile
            yield db

    @contextmanager
    def _transaction(self, write: bool) -> Iterator[Database]:
        """One inside another is part of it. One thread has one at a time."""
        with self._mutex, self._reporting():
            if self._db.conn.in_transaction:
                yield self._db
                return
            with self._db.conn:
                self._lock(write)
                yield self._db

    def _lock(self, write: bool) -> None:
        """Take at the start every lock that will be needed, so that no later statement can find one held."""
        start, told = time.monotonic(), False
        while True:
            try:
                self._db.conn.execute("BEGIN EXCLUSIVE" if write else "BEGIN")
                self._db.conn.execute("PRAGMA schema_version").fetchall()
                return
            except sqlite3.OperationalError as error:
                self._db.conn.rollback()
                waited = time.monotonic() - start
                if not error.sqlite_errorname.startswith("SQLITE_BUSY") or waited >= LOCK_WAIT_S:
                    raise
            if waited >= _QUIET_WAIT_S and not told:
                notice(f"waiting for another process to let go of {self._path}")
                told = True

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise self._explained(error) from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            if "unknown field" in str(error):
                raise self._unusable(f"a newer mmatune wrote to it, or it is damaged ({error})") from None
            raise self._damaged(str(error)) from None
        except OSError as error:
            raise self._unusable(str(error.strerror)) from None

    def _explained(self, error: sqlite3.Error) -> StorageError:
        # The module's own errors, as for text that does not decode, have no name.
        name, path = getattr(error, "sqlite_errorname", ""), self._path
        kept = "what was recorded is kept, and the same command resumes"
        if name.startswith("SQLITE_CORRUPT"):
            return self._damaged(str(error))
        if name == "SQLITE_FULL":
            return self._unusable(f"the disk is full; {kept} once there is room")
        if name.startswith("SQLITE_IOERR"):
            return self._unusable(f"the disk failed, or is full, or a quota was reached; {kept}")
        if name.startswith("SQLITE_BUSY"):
            return self._unusable(f"another process has held it for {LOCK_WAIT_S} s; {kept}")
        if name == "SQLITE_READONLY_DBMOVED":
            return self._unusable("it was moved or deleted while in use")
        if name == "SQLITE_READONLY_ROLLBACK":
            return self._unusable(
                f"it is read-only, and a write that was cut off must be undone first; "
                f"copy it and {path.name}-journal to a folder that you can write to"
            )
        if name.startswith(("SQLITE_READONLY", "SQLITE_CANTOPEN")):
            if os.access(path, os.F_OK) and not os.access(path, os.R_OK):
                return self._unusable("you may not read it")
            for place, what in (path, "the file"), (path.parent, "its folder"):
                if os.access(place, os.F_OK) and not os.access(place, os.W_OK):
                    return self._unusable(f"{what} is read-only; give --db a file that you can write to")
        return self._unusable(str(error))

    def _damaged(self, how: str) -> StorageError:
        return self._unusable(
            f"it is damaged ({how}), and was left as it is; give --db another file, "
            "or salvage it with the sqlite3 shell's .recover"
        )

    def _unusable(self, why: str) -> StorageError:
        return StorageError(f"cannot use the database {self._path}: {why}")


def _connect(path: Path | str) -> Database:
    return Database(sqlite3.connect(path, timeout=_TRY_S, check_same_thread=False), execute_plugins=False)
