"""The life and death of the worker process."""

import fcntl
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from mmatune.errors import InputError, ToolError
from mmatune.runtime.card import Card
from mmatune.runtime.values import Timing
from tests.runtime.sweeps import first_is_quick

# No main guard, on purpose.
SCRIPT = """
import pickle, signal, sys
from mmatune.runtime.card import Card
from mmatune.runtime.device import probe
signal.signal(signal.SIGINT, signal.default_int_handler)
kernel = pickle.load(open(sys.argv[1], "rb"))
try:
    Card(probe(), time_limit_s=300).measure(kernel)
except KeyboardInterrupt:
    print("interrupted")
"""


def eventually(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize(
    ("blow", "output"), first_is_quick([(signal.SIGKILL, ""), (signal.SIGINT, "interrupted\n")])
)
def test_a_hung_worker_dies_with_its_parent_and_in_silence(stub, kernels, tmp_path, blow, output):
    stub.configure(faults={1: "hang"})
    (tmp_path / "kernel").write_bytes(pickle.dumps(kernels[0]))
    (tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, "script.py", "kernel"],
        cwd=tmp_path,
        env=stub.env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as parent:
        try:
            worker = eventually(lambda: stub.log("hang"))[0]["pid"]
            assert is_running(worker)
            os.killpg(parent.pid, blow)  # as a terminal does
            assert parent.communicate(timeout=120)[0] == output
        finally:
            parent.kill()
    eventually(lambda: not is_running(worker))


@pytest.mark.sweep
def test_the_worker_outlives_its_starting_thread_and_is_replaced_if_it_dies_idle(open_card, stub, kernels):
    card = open_card()
    thread = threading.Thread(target=card.measure, args=[kernels[0]])
    thread.start()
    thread.join()
    assert isinstance(card.measure(kernels[0]), Timing)
    (first,) = {entry["pid"] for entry in stub.log()}
    os.kill(first, signal.SIGKILL)
    os.waitid(os.P_PID, first, os.WEXITED | os.WNOWAIT)
    assert isinstance(card.measure(kernels[0]), Timing)
    second = stub.log()[-1]["pid"]
    card.close()
    assert second != first
    assert not is_running(second)


def test_a_worker_that_cannot_start_is_not_the_candidates_fault(open_card, kernels, monkeypatch, tmp_path):
    card = open_card(devices=0)
    with pytest.raises(ToolError, match="CUDA_ERROR_NO_DEVICE"):
        card.measure(kernels[0])
    (tmp_path / "msgspec.py").write_text("raise ImportError('a broken install')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ToolError, match=r"status 1.*ImportError: a broken install$"):
        card.measure(kernels[0])
    monkeypatch.setattr(sys, "executable", str(tmp_path / "absent"))
    with pytest.raises(ToolError, match="cannot start"):
        card.measure(kernels[0])


@pytest.mark.sweep
def test_two_users_of_one_card_wait_for_each_other(open_card, stub, kernels):
    card = open_card()
    card.measure(kernels[0])
    (lock,) = stub.folder.glob("*.lock")
    results = []
    thread = threading.Thread(target=lambda: results.append(card.measure(kernels[0])))
    with lock.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        calls = len(stub.log())
        thread.start()
        thread.join(0.5)
        assert len(stub.log()) == calls
    thread.join()
    assert isinstance(results[0], Timing)


@pytest.mark.parametrize("limit", [0, -1, float("nan"), float("inf")])
def test_a_bad_time_limit(limit):
    with pytest.raises(InputError, match=f"is {limit} s"):
        Card(None, time_limit_s=limit)
