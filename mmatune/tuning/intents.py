"""Saying in the database what is about to be searched, ahead of the seconds that a search takes to set up."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mmatune.errors import MmatuneError
from mmatune.problem import Problem
from mmatune.store import Store
from mmatune.store.intents import declare, withdraw


@contextmanager
def intending(db: Path, problems: Iterable[Problem], gpu: str) -> Iterator[None]:
    """A kill or Ctrl-C inside leaves the problems unfinished, so that no earlier winner is exported for them.

    A database that is yet to be made has no earlier winner.
    """
    if not db.is_file():
        yield
        return
    with Store(db, create=True) as store:
        since = declare(store, problems, gpu)

    def end(*, fulfilled: bool) -> None:
        with suppress(MmatuneError), Store(db, create=True) as store:
            withdraw(store, since, fulfilled=fulfilled)

    try:
        yield
    except MmatuneError:
        end(fulfilled=False)
        raise
    end(fulfilled=True)
