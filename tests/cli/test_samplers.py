"""`--sampler`, `tune(sampler=...)`, and stored searches as Optuna's studies."""

import json
import logging
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import optuna
import pytest
from optuna import samplers

import mmatune
from mmatune.config import DEFAULTS, format_pins
from mmatune.search.samplers import name_of
from mmatune.store import Store
from mmatune.store.resuming import of_search
from mmatune.store.selection import Selection
from tests import cli
from tests.store.test_released_formats import VERSION_1, VERSION_2, WITH_INTENTS, database

SHAPE = "64x16x128"
PINS = (
    f"instr=64x16x16 tile=64x16x64 warps=4x1 promote_k=never {format_pins(DEFAULTS)}"  # not stages or swizzle
)
QUICK = {"gpu": "h100", "predict": True, "pins": PINS, "db": "runs.db"}

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")


def search(*options, trials=3, status=0):
    given = "--predict", "--set", PINS, "--trials", trials, "--db", "runs.db", "--json"
    return cli.mmatune("search", SHAPE, *given, *options, status=status)


def tried(search_id):
    with Store(Path("runs.db")) as store:
        return store.trials(search_id)


def test_each_sampler_has_a_search_of_its_own_and_resumes_it():
    usual, random = cli.result_of(search()), cli.result_of(search("--sampler", "random"))
    assert ("sampler" in usual["notes"], random["notes"]["sampler"]) == (False, "random")
    assert [t.config for t in tried(1)] != [t.config for t in tried(2)]
    again = cli.result_of(search("--sampler", "Random", trials=4))
    assert (again["trials"]["new"] + again["trials"]["reused"], len(tried(1)), len(tried(2))) == (4, 3, 4)

    listed = json.loads(cli.mmatune("report", "--list", "--json", "--db", "runs.db").stdout)
    assert [run["sampler"] for run in listed] == ["model", "random"]
    assert "sampler" in cli.words(cli.mmatune("report", "--search", 2, "--compare", 1, "--db", "runs.db"))
    resume = of_search(*Selection(Path("runs.db")).every()[-1], Path("runs.db"))
    assert "--sampler random" in " ".join(resume.words)


@pytest.mark.sweep
def test_on_many_cards_another_sampler_is_used_and_is_not_handed_the_defaults_winner(stub):
    stub.configure(devices=2, shortcut_above=0)
    given = "--set", PINS, "--trials", 1, "--db", "runs.db", "--no-cublas", "--devices", "all"
    cli.spawn(stub.env, "search", SHAPE, *given)
    cli.spawn(stub.env, "search", SHAPE, "64x16x256", *given, "--sampler", "tpe")
    assert [run.sampler for _, run in Selection(Path("runs.db")).every()] == ["model", "tpe", "tpe"]
    assert tried(1)[0].config not in [trial.config for trial in tried(2) + tried(3)]


@pytest.mark.parametrize("command", ["search", "bench"])
def test_an_unknown_sampler_is_refused_before_anything_is_written(command):
    done = cli.mmatune(command, SHAPE, "--sampler", "cmaes", status=2)
    assert "model, tpe, random" in done.stderr
    assert list(Path().iterdir()) == []


class Counting(samplers.RandomSampler):
    told = 0

    def after_trial(self, *_):
        self.told += 1


def test_tune_uses_the_very_sampler_and_resumes_only_with_the_same_one(capfd):
    sampler = Counting(seed=1)
    mmatune.tune(SHAPE, sampler=sampler, trials=2, **QUICK)
    mmatune.tune(SHAPE, sampler=sampler, trials=3, **QUICK)
    assert sampler.told >= len(tried(1)) == 3
    other = Counting(seed=2)
    result = mmatune.tune(SHAPE, sampler=other, trials=2, **QUICK).result
    assert other.told >= len(tried(2)) == 2
    assert result.notes["sampler"].startswith("Counting:")
    assert capfd.readouterr() == ("", "")


def test_equal_samplers_have_one_name_and_others_another():
    tpe = samplers.TPESampler
    assert name_of(tpe(seed=1)) == name_of(tpe(seed=1)) != name_of(tpe(seed=1, n_startup_trials=3))
    first, second = Counting(), Counting()
    first.hook = second.hook = lambda: None  # which cannot be pickled
    assert name_of(first) == name_of(first) != name_of(second)


@pytest.mark.parametrize(
    ("sampler", "named"),
    [
        ("grid", "unknown sampler"),
        (None, "an instance of an Optuna sampler"),
        (samplers.TPESampler, "an instance of an Optuna sampler"),
        (samplers.GridSampler({"swizzle": ["64"]}), "GridSampler cannot"),
        (samplers.BruteForceSampler, "BruteForceSampler cannot"),
        (samplers.CmaEsSampler, "CmaEsSampler needs cmaes"),
        (samplers.GPSampler, "GPSampler needs torch"),
    ],
)
def test_tune_refuses_a_sampler_that_cannot_serve(sampler, named, monkeypatch):
    for package in ("cmaes", "torch"):
        monkeypatch.setitem(sys.modules, package, None)
    if isinstance(sampler, type) and sampler is not samplers.TPESampler:
        sampler = sampler()
    with pytest.raises(mmatune.MmatuneError, match=named):
        mmatune.tune(SHAPE, sampler=sampler, **QUICK)
    assert list(Path().iterdir()) == []


def test_a_stored_search_opens_with_its_knobs_and_says_that_it_is_predicted(caplog):
    winner = mmatune.tune(SHAPE, sampler="random", trials=6, **QUICK).result.config
    with caplog.at_level(logging.DEBUG, "optuna"):
        study = mmatune.open_study((64, 16, 128), "bf16", db="runs.db")
        assert optuna.logging.get_verbosity() == logging.DEBUG
    assert [(t.value, t.params) for t in study.trials] == [
        (t.time_us, {"swizzle": str(t.config.swizzle or "none"), "stages": t.config.stages}) for t in tried(1)
    ]
    about = study.user_attrs
    assert (about["measured"], about["winner"], about["fixed"]["tile_n"]) == (False, str(winner), "16")
    assert study.metric_names == ["predicted µs"] and "predicted" in study.study_name
    with pytest.raises(mmatune.InputError, match="no such search"):
        mmatune.open_study(search=2, db="runs.db")


@pytest.mark.parametrize("folder", [VERSION_1, VERSION_2, WITH_INTENTS], ids=lambda folder: folder.name)
def test_every_released_database_opens_as_studies_and_is_left_as_it_was(folder, tmp_path):
    db = database(folder, tmp_path)
    before = db.read_bytes()
    cli.mmatune("study", "--db", db, "--storage", "optuna.db")
    with Store(db) as store:
        stored = {search.id: (search.measured, store.trials(search.id)) for search in store.searches()}
    assert len(optuna.get_all_study_names("sqlite:///optuna.db")) == len(stored)
    for search_id, (measured, trials) in stored.items():
        name = mmatune.open_study(search=search_id, db=db).study_name
        study = optuna.load_study(study_name=name, storage="sqlite:///optuna.db")
        assert [(t.user_attrs["config"], t.value) for t in study.trials] == [
            (str(t.config), t.time_us) for t in trials
        ]
        assert (study.user_attrs["measured"], study.user_attrs["sampler"]) == (measured, "model")
    assert db.read_bytes() == before


def test_a_copy_follows_its_search_and_replaces_no_other_study():
    storage = optuna.storages.InMemoryStorage()
    for trials in (2, 2, 4):
        search(trials=trials)
        study = mmatune.open_study(db="runs.db", storage=storage)
        assert (len(study.trials), len(optuna.get_all_study_names(storage))) == (trials, 1)
    study.add_trial(optuna.trial.create_trial(value=1.0))
    with pytest.raises(mmatune.InputError, match="other trials"):
        mmatune.open_study(db="runs.db", storage=storage)
    assert len(mmatune.open_study(db="runs.db", storage=storage, force=True).trials) == 4


@pytest.mark.parametrize(
    "place", ["ours.db", "sqlite:///ours.db", "notes.txt", "no/such.db", "nonsense://", "."]
)
def test_a_storage_that_is_not_optunas_is_refused_and_left_alone(place, tmp_path):
    db = database(VERSION_2, tmp_path).rename("ours.db")
    Path("notes.txt").write_text("not a database, though long enough to be taken for one" * 4)
    done = cli.mmatune("study", "--db", db, "--storage", place, status=2)
    assert len(done.stderr.splitlines()) == 1
    with closing(sqlite3.connect(db)) as connection:
        assert not connection.execute("select 1 from sqlite_master where name = 'studies'").fetchall()
    assert sorted(path.name for path in Path().iterdir()) == ["notes.txt", "ours.db"]
