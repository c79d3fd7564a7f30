"""--devices, on a stub driver with several cards."""

import fcntl
import json
import os
import pickle
import re
import signal
from collections import Counter

import msgspec
import pytest

from mmatune.errors import InputError
from mmatune.runtime import selection as devices
from mmatune.runtime.machine import Machine, describe
from mmatune.runtime.values import Device
from mmatune.tuning.runner import Runner
from tests.cli import spawn
from tests.kernels import plan_for
from tests.runtime.test_worker import eventually, is_running
from tests.stub_driver.options import CARDS
from tests.tuning import SEARCH, SHAPES, parent_of, query, results_of, started


def test_one_shape_uses_every_card_of_one_model_and_outlives_a_card(stub):
    stub.configure(devices=4, cards={1: CARDS["sm_80"]}, faults={4: "lose-card"})
    done = spawn(stub.env, *SEARCH, SHAPES[0], "--trials", 5, "--devices", "all")
    (result,) = results_of(done)
    assert "GPU 1 (Stub A100" in done.stderr
    assert {entry["card"] for entry in stub.log("cuLaunchKernelEx")} == {0, 2, 3}
    assert (result["trials"]["new"], result["trials"]["failed"]) == (5, 1)
    assert query("select reason from trials where status = 'failed'") == [("fault",)]

    # Each leader was loaded for its trial and again for the final, and the second loads are all on one card.
    loads, seen = [], set()
    for entry in stub.log("cuModuleLoadData"):
        loads += [entry["card"]] * (entry["kernel"] in seen)
        seen.add(entry["kernel"])
    assert len(loads) == len(result["leaders"]) > 1
    assert [f"GPU {card}" for card in set(loads)] == re.findall(r"GPU \d", result["notes"]["card"])
    assert "disturbed" not in result["notes"]


def test_shapes_go_side_by_side_and_a_trial_that_kills_its_worker_is_given_up(stub):
    stub.configure(devices=2, faults={2: "kill-search"})
    done = spawn(stub.env, *SEARCH, *SHAPES[:2], "--trials", 2, "--devices", "0,1")
    results = results_of(done)
    assert [result["problem"]["n"] for result in results] == [16, 32]
    assert [(result["trials"]["new"], result["trials"]["reused"]) for result in results] == [(2, 0)] * 2
    assert {entry["card"] for entry in stub.log("cuGraphLaunch")} == {0, 1}
    failed = query("select reason from trials where status = 'failed'")
    assert set(failed) == {("lost_worker",)}
    loads = Counter(entry["kernel"] for entry in stub.log("cuModuleLoadData"))
    assert loads.pop(2) == done.stderr.count("was lost") == 3 * len(failed)
    assert loads.total() == 2 * (4 - len(failed))  # once as a trial and once in a final: none was redone


@pytest.mark.sweep
def test_a_lost_cards_job_goes_on_on_another(stub):
    stub.configure(devices=2, cards={1: {"faults": dict.fromkeys(range(1, 9), "lose-card")}})
    done = spawn(stub.env, *SEARCH, *SHAPES[:2], "--trials", 2, "--devices", "all")
    assert re.search("GPU 1 [^:]*left out", done.stderr)
    assert sorted((r["trials"]["new"], r["trials"]["failed"]) for r in results_of(done)) == [(2, 0), (2, 1)]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("blow", "shapes"),
    [(signal.SIGKILL, SHAPES[:2]), (signal.SIGINT, SHAPES[:2]), (signal.SIGINT, SHAPES[:1])],
)
def test_nothing_stays_behind_holding_a_card_or_its_turn(stub, blow, shapes):
    stub.configure(devices=2, faults=dict.fromkeys(range(2, 20), "hang"))
    with started(stub.env, *SEARCH, *shapes, "--trials", 6, "--devices", "all") as search:
        eventually(lambda: len(stub.log("hang")) == 2 and query("select * from trials where status = 'ok'"))
        workers = [entry["pid"] for entry in stub.log("hang")]
        processes = {*workers, *map(parent_of, workers)}
        os.killpg(search.pid, blow)
        output, errors = search.communicate(timeout=60)
    assert "Traceback" not in errors
    assert search.returncode == (130 if blow == signal.SIGINT else -blow)
    if blow == signal.SIGINT:
        assert len(json.loads(output)["unfinished"]) == len(shapes)
    eventually(lambda: not any(map(is_running, processes)))
    for path in stub.folder.glob("*.lock"):
        with path.open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert query("select distinct status from trials where status != 'illegal'") == [("ok",)]


@pytest.mark.sweep
@pytest.mark.parametrize("flags", [[], ["--devices", "all"]])
def test_a_problem_too_big_for_the_free_memory_is_refused_before_any_is_tuned(stub, flags):
    stub.configure(devices=2, memory_bytes=2**24)
    done = spawn(stub.env, *SEARCH, SHAPES[0], "2048x3584x64", *flags, status=2)
    assert "15,417,344" in done.stderr
    assert "16,777,200" in done.stderr
    assert query("select count(*) from searches") == [(0,)]


def _card(ordinal, name="NVIDIA H100 80GB HBM3", arch="sm_90a", sm_count=132):
    return Device(name, arch, sm_count, 232_448, 2**25, 2**36, 1980, 3e12, "580.0", ordinal)


@pytest.fixture
def choose(monkeypatch):
    cards = [
        _card(0),
        _card(1, "NVIDIA A100", "sm_80"),
        _card(2),
        _card(3, sm_count=60),
        _card(4, "T4", "sm_75"),
    ]
    monkeypatch.setattr(devices, "probe_all", lambda: cards)
    monkeypatch.setattr(devices, "probe", cards.__getitem__)

    def choose(text, device=cards[0], **asked):
        said = []
        chosen = devices.choose_cards(Machine(describe(cards[0]), device, **asked), text, said.append)
        return [(each.gpu.name, each.device and each.device.ordinal) for each in chosen], " ".join(said)

    return choose


def test_the_choice_of_cards(choose):
    assert choose(" ALL")[0] == [("h100", 0), ("h100", 2)]  # not the one with fewer SMs
    assert choose("2, 0,2")[0] == [("h100", 2), ("h100", 0)]
    assert choose("1")[0] == [("a100", 1)]
    chosen, said = choose("all", None, why_predicted="no driver")
    assert (chosen, "--devices" in said, "no driver" in said) == ([("h100", None)], True, True)


@pytest.mark.parametrize(
    ("text", "asked", "why"),
    [
        *((text, {}, "--devices.*ordinals") for text in ("", "0,", "-1", "0 1", "gpu0", "9" * 5000)),
        ("0,1", {}, "GPU 0 .*H100.* GPU 1 .*A100"),
        ("1", {"wanted": "h100"}, "--gpu.* h100"),
        ("4", {}, "GPU 4 .*sm_75"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_choice_of_cards(choose, text, asked, why):
    with pytest.raises(InputError, match=why):
        choose(text, **asked)


def test_a_problem_that_has_been_to_a_worker_names_the_same_search():
    problem = plan_for().problem
    assert msgspec.json.encode(pickle.loads(pickle.dumps(problem))) == msgspec.json.encode(problem)


def test_devices_and_ray_do_not_go_together(tmp_path):
    with pytest.raises(InputError, match=r"--devices.*--ray"):
        Runner(Machine(describe(_card(0))), tmp_path / "db", devices="all", ray="127.0.0.1:1")
