"""Throttling and other processes, as the stub NVML reports them."""

import os
import re
from types import SimpleNamespace

import pytest

from mmatune.records import Trial
from mmatune.runtime import monitor, nvml
from mmatune.runtime.values import Condition, Device
from mmatune.tuning.conditions import Conditions, disturbances

DEVICE = Device("H100", "sm_90a", 132, 232_448, 2**25, 2**36, 1980, 3e12, "580.0")


def test_workers_of_mmatune_are_no_strangers_whatever_their_pids(open_card, kernels):
    other_search = open_card(pids="renumbered")
    other_search.measure(kernels[0])
    assert not {"disturbed", "unwatched"} & set(open_card(pids="renumbered").final(kernels[:1]).notes)


def test_a_stranger_and_heat_spoil_a_final(open_card, kernels):
    card = open_card(pids="renumbered", strangers=1, clock_reasons=0x48, clocks_mhz=[1200])
    note = card.final(kernels[:1]).notes["disturbed"]
    assert "final" in note
    assert "thermal" in note and "1200 of 1980 MHz" in note
    assert "process" in note


@pytest.mark.parametrize(
    ("options", "why"), [({"nvml": False}, "Driver Not Loaded"), ({"pids": "hidden"}, "hides")]
)
def test_what_cannot_be_watched_is_said(open_card, kernels, options, why):
    notes = open_card(**options).final(kernels[:1]).notes
    assert why in notes["unwatched"]
    assert "disturbed" not in notes


@pytest.mark.parametrize(
    ("clocks", "listed", "kinds"),
    [
        ([(345, 0), (1980, 0), (1900, 0)], [1, 1], []),  # waking up
        ([(1980, 0), (345, 0x1)], [1, 1], []),  # the work had ended
        ([(1410, 0x2), (1410, 0x2)], [1, 1], []),  # locked by the user
        ([(1980, 0), (1400, 0x4)], [1, 1], ["capped"]),
        ([(1980, 0), (1400, 0)], [1, 1], ["slowed"]),
        ([(1400, 0x84)], [1, 1], ["throttled"]),
        ([], [2, 1], []),  # a worker on its way out
        ([], [3, 3], ["shared"]),
    ],
)
def test_what_counts_as_a_disturbance(monkeypatch, tmp_path, clocks, listed, kinds):
    class Sensors:
        def __init__(self, _):
            self.clock, self.processes = iter(clocks).__next__, iter(listed).__next__

    monkeypatch.setattr(monitor, "Sensors", Sensors)
    monkeypatch.setattr(monitor, "_CENSUS_EVERY_S", float("inf"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    seen, watcher = [], monitor.Monitor(DEVICE)
    with watcher.watching(seen.append):
        for _ in clocks:
            watcher.look()
    assert [condition.kind for condition in seen] == kinds


def test_each_is_said_once():
    said = []
    conditions = Conditions(said.append)
    for condition in [Condition("capped", "a cap"), Condition("shared", "a stranger")] * 3:
        conditions.hear(DEVICE, condition)
    capped, shared = said
    assert capped == "GPU 0: a cap" and re.match("GPU 0: a stranger.* times", shared)


def test_the_note_counts_the_trials_that_met_each_finding():
    trials = [Trial(None, "ok", detail=detail) for detail in (None, "900 MHz; a stranger", "1200 MHz")]
    note = disturbances([*trials, Trial(None, "failed", "fault", "a bad address")])
    assert re.fullmatch(r"\D*2 \D*900 MHz; \D*1 \D*a stranger", note)


def test_the_program_that_asked_for_the_search_is_no_stranger(monkeypatch):
    listed = [SimpleNamespace(pid=pid) for pid in (os.getpid(), os.getppid(), -1)]
    library = SimpleNamespace(
        nvmlDeviceGetHandleByUUID=str, nvmlDeviceGetComputeRunningProcesses=lambda _: listed
    )
    monkeypatch.setattr(nvml, "_library", lambda: library)
    assert nvml.Sensors("").processes() == 2
