import ctypes.util
import subprocess
import sys

import pytest

from tests.runtime.sweeps import first_is_quick

REASON = """
from mmatune.errors import ToolError
from mmatune.runtime.device import probe
try:
    probe({})
except ToolError as error:
    print(error)
"""


def test_probe_describes_the_card_without_making_a_context(stub):
    stub.configure(l2_bytes=50 * 2**20)
    device = stub.probe()
    assert device.name == "Stub driver for tests (not a GPU)"
    assert (device.arch, device.sm_count, device.smem_per_block) == ("sm_90a", 132, 232_448)
    assert (device.l2_bytes, device.memory_bytes, device.clock_mhz) == (50 * 2**20, 80 * 2**30, 1980)
    assert device.dram_bytes_per_s == pytest.approx(3.35e12, rel=0.01)
    assert device.driver == "580.0.0 (CUDA 13.0)"
    assert bytes.fromhex(device.uuid).startswith(b"\0stub\0")
    assert not stub.log("cuDevicePrimaryCtxRetain", "cuCtxSetCurrent")
    assert not stub.errors()


@pytest.mark.sweep
def test_only_hopper_gets_the_a_suffix(stub):
    stub.configure(capability=(8, 9))
    assert stub.probe().arch == "sm_89"


@pytest.mark.parametrize(
    ("options", "ordinal", "reason"),
    first_is_quick(
        [
            ({"devices": 0}, 0, "sees no GPU"),
            ({"cuda_version": 12040}, 0, "CUDA 12.4"),
            ({}, 1, "GPU 1"),
        ]
    ),
)
def test_probe_says_in_one_line_why_there_is_no_card(stub, options, ordinal, reason):
    stub.configure(**options)
    done = stub.python(REASON.format(ordinal))
    assert reason in done.stdout
    assert (done.stdout.count("\n"), done.stderr) == (1, "")


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="this machine has a driver")
def test_no_driver():
    done = subprocess.run([sys.executable, "-c", REASON.format(0)], capture_output=True, text=True)
    assert ("libcuda.so.1" in done.stdout, done.stdout.count("\n"), done.stderr) == (True, 1, "")


def test_the_parent_side_does_not_import_cuda():
    code = (
        "import sys, mmatune.runtime.card, mmatune.runtime.device; sys.exit('cuda.bindings' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
