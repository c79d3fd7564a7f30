"""Putting a study in one of Optuna's storages, where its dashboard can read it."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import optuna
from optuna.exceptions import OptunaError
from optuna.storages import BaseStorage, RDBStorage
from sqlalchemy.engine import URL, make_url
from sqlalchemy.exc import SQLAlchemyError

from mmatune.errors import InputError
from mmatune.search.quiet import experimentally, quietly


def storage_url(place: str) -> str:
    """`place` is a database's URL, or else the path of a SQLite file."""
    if "://" in place:
        return place
    return URL.create("sqlite", database=str(Path(place).absolute())).render_as_string()


def open_storage(place: str) -> BaseStorage:
    with _reporting():
        url = make_url(storage_url(place))
        if url.get_backend_name() == "sqlite" and url.database:
            _require_optunas(Path(url.database))
        return RDBStorage(storage_url(place))


def _require_optunas(file: Path) -> None:
    """Optuna would add its tables to any database, ours included."""
    if not file.parent.is_dir():
        raise InputError(f"cannot make {file}: there is no folder {file.parent}")
    if file.is_file():
        with closing(sqlite3.connect(f"{file.absolute().as_uri()}?mode=ro", uri=True)) as db:
            tables = {name for (name,) in db.execute("select name from sqlite_master")}
        if tables and not tables >= {"studies", "version_info"}:
            raise InputError(f"{file} is not an Optuna storage, and was left as it is; name another file")


def copy_into(storage: BaseStorage, study: optuna.Study, *, force: bool) -> optuna.Study:
    """An earlier copy is kept if it is whole, and replaced if the search has gone on since."""
    name, ours = study.study_name, study.get_trials(deepcopy=False)
    with _reporting():
        if name in optuna.get_all_study_names(storage):
            there = optuna.load_study(study_name=name, storage=storage)
            theirs = there.get_trials(deepcopy=False)
            pairs = list(zip(theirs, ours, strict=False))
            is_earlier = len(theirs) <= len(ours) and all(
                t.user_attrs.get("config") == o.user_attrs["config"]
                and (t.value == o.value or None in (t.value, o.value))
                for t, o in pairs
            )
            if not (is_earlier or force):
                raise InputError(f"the storage has other trials in its study {name!r}; --force replaces it")
            is_whole = is_earlier and len(theirs) == len(ours) and all(t.state == o.state for t, o in pairs)
            if is_whole and there.user_attrs == study.user_attrs:
                return there
            optuna.delete_study(study_name=name, storage=storage)
        copy = optuna.create_study(storage=storage, study_name=name, directions=study.directions)
        with experimentally():
            copy.set_metric_names(study.metric_names or [])
        copy.add_trials(ours)
        for key, value in study.user_attrs.items():
            copy.set_user_attr(key, value)
        return copy


@contextmanager
def _reporting() -> Iterator[None]:
    try:
        with quietly():
            yield
    except InputError:
        raise
    # Optuna raises RuntimeError for a storage of another version, and SQLAlchemy ValueError for a bad port.
    except (SQLAlchemyError, sqlite3.Error, OptunaError, ImportError, RuntimeError, ValueError) as error:
        reason = str(getattr(error, "orig", None) or error).splitlines()[0]
        raise InputError(f"cannot use the Optuna storage: {reason}") from error
