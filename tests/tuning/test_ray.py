"""--ray, on clusters that these tests start, with the stub driver for their GPUs. The driver has none."""

import importlib.util
import json
import os
import re
import shutil
import signal
import socket
import sys
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from mmatune.errors import InputError, ToolError
from mmatune.tuning.distributed.cluster import connected
from tests.cli import spawn
from tests.runtime.test_worker import eventually, is_running
from tests.stub_driver import ROOT, Stub
from tests.stub_driver.options import CARDS
from tests.tuning import SEARCH, SHAPES, parent_of, query, results_of, started
from tests.tuning.local_ray import local_ray

# For a test that counts the workers, which a slow machine may start more than 30 s apart.
PATIENT = [
    "-c",
    "from mmatune.tuning.distributed import pool; "
    "pool._STRAGGLER_S = pool._START_LIMIT_S = 600; import mmatune.__main__",
]


def needs_ray(test):
    missing = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")
    return pytest.mark.heavy(missing(test))


class Cluster:
    """Two H100s and an A100."""

    def __init__(self, stub, address, variables):
        self.stub, self.flags = stub, ["--ray", address]
        self.env = os.environ | variables | {"CUDA_VISIBLE_DEVICES": ""}

    def configure(self, **options):
        self.stub.configure(devices=3, obeys_visible_devices=True, cards={1: CARDS["sm_80"]}, **options)


@pytest.fixture(scope="module")
def running(stub_library, tmp_path_factory):
    stub = Stub(stub_library, tmp_path_factory.mktemp("stub"))
    with local_ray(stub.env, gpus=3) as found:
        yield Cluster(stub, *found)


@pytest.fixture
def cluster(running):
    for name in ("log.jsonl", "kernels.txt"):
        (running.stub.folder / name).unlink(missing_ok=True)
    running.configure()
    return running


@needs_ray
def test_shapes_are_spread_and_a_killed_worker_costs_only_its_trial(cluster):
    stub = cluster.stub
    cluster.configure(faults=dict.fromkeys(range(2, 20), "hang"))
    with started(cluster.env, *SEARCH, *SHAPES, "--trials", 2, *cluster.flags, program=PATIENT) as search:
        eventually(lambda: len(stub.log("hang")) == 2 or search.poll() is not None)
        before = query("select id, created_at from trials where status = 'ok'")
        assert before  # recorded as they ended
        cluster.configure()
        for entry in stub.log("hang"):
            os.kill(parent_of(entry["pid"]), signal.SIGKILL)
        output, errors = search.communicate(timeout=300)
    assert search.returncode == 0, errors
    assert re.search("left out.*Stub A100", errors)
    assert re.search("2 Ray workers.*measured.*Stub driver", errors)
    assert errors.count("was lost") == 2

    assert output.startswith("{"), output  # Ray's own word of the deaths is not there
    results = json.loads(output)["results"]
    assert [result["problem"]["n"] for result in results] == [16, 32, 48]
    for result in results:
        assert (result["measured"], result["target"]["driver"]) == (True, "580.0.0 (CUDA 13.0)")
        assert (result["trials"]["new"], result["trials"]["reused"], result["trials"]["failed"]) == (2, 0, 0)
    assert set(before) <= set(query("select id, created_at from trials"))
    loads = Counter(entry["card"] for entry in stub.log("cuModuleLoadData"))
    assert set(loads) == {0, 2}
    assert loads.total() == 2 + 6 + sum(len(result["leaders"]) for result in results)


@needs_ray
def test_a_trial_that_keeps_killing_its_worker_is_recorded_as_failed(cluster):
    cluster.configure(faults={1: "kill-search"})
    done = spawn(cluster.env, *SEARCH, SHAPES[0], "--trials", 2, *cluster.flags)
    assert results_of(done)[0]["trials"]["failed"] == 1
    assert query("select reason from trials where status != 'illegal'") == [("lost_worker",), (None,)]


@needs_ray
@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL])
def test_the_drivers_end_is_every_workers(cluster, blow):
    cluster.configure(faults={2: "hang"})
    with started(cluster.env, *SEARCH, SHAPES[0], "--trials", 4, *cluster.flags) as search:
        worker = eventually(lambda: cluster.stub.log("hang"))[0]["pid"]
        actor = parent_of(worker)
        os.killpg(search.pid, blow)
        output, errors = search.communicate(timeout=60)
    assert "Traceback" not in errors
    if blow == signal.SIGINT:
        assert (search.returncode, len(json.loads(output)["unfinished"])) == (130, 1)
    eventually(lambda: not is_running(worker) and not is_running(actor))


@needs_ray
def test_a_worker_with_other_code_is_refused(cluster):
    package = shutil.copytree(ROOT / "mmatune", "other/mmatune", ignore=shutil.ignore_patterns("*.pyc"))
    with Path(package, "codegen/kernel.py").open("a") as file:
        file.write("# changed\n")
    env = cluster.env | {"PYTHONPATH": str(Path("other").absolute())}
    done = spawn(env, *SEARCH, SHAPES[0], *cluster.flags, status=2)
    assert len(set(re.findall(r"\b[0-9a-f]{12}\b(?= here| there)", done.stderr))) == 2
    assert (query("select count(*) from searches"), cluster.stub.log()) == ([(0,)], [])


@needs_ray
def test_with_no_gpus_predicted_searches_are_spread_and_data_files_travel():
    for name in "ab":
        np.save(f"{name}.npy", np.random.default_rng(0).normal(size=(16, 64)).astype(np.float32))
    arguments = [*SEARCH, *SHAPES[:2], "--trials", 3, "--inputs", "a.npy,b.npy"]  # not in a worker's folder
    with (
        local_ray(os.environ, gpus=0) as (address, variables),
        started(os.environ | variables, *arguments, "--ray", address, program=PATIENT) as search,
    ):
        output, errors = search.communicate(timeout=900)
    assert search.returncode == 0, errors
    assert re.search("2 Ray workers.*predicted.*no GPU", errors)
    spread = json.loads(output)["results"]
    assert [(r["measured"], "no GPU" in r["notes"]["predicted"]) for r in spread] == [(False, True)] * 2
    assert "a.npy" in spread[0]["notes"]["error"]
    here = results_of(spawn(os.environ, *arguments, "--predict"))
    assert [(r["config"], r["trials"]["new"]) for r in here] == [(r["config"], 0) for r in spread]


@needs_ray
def test_an_address_that_is_not_rays(monkeypatch):
    monkeypatch.setattr("mmatune.tuning.distributed.cluster._ANSWER_LIMIT_S", 0.5)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(ToolError, match=f"{address}.* refused"), connected(address):
            pass
        server.listen()

        def answer():
            with server.accept()[0] as client:
                client.recv(100)
                client.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

        threading.Thread(target=answer).start()
        with pytest.raises(ToolError, match=f"{address}.*6379"), connected(address):
            pass
        with pytest.raises(ToolError, match="timed out"), connected(address):
            pass


@pytest.mark.parametrize(
    "address", ["", "local", "head", "head:port", "head:99999", "http://head:8265", "[::1"]
)
def test_a_malformed_address(monkeypatch, address):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InputError, match=r"^--ray.*HOST:PORT"), connected(address):
        pass


def test_without_ray(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ToolError, match=r"pip install 'mmatune\[ray\]'"), connected("auto"):
        pass
