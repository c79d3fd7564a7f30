"""The tests that need a card, on the stub's cards, so that a first real run does not trip over the tests."""

import re
import subprocess
import sys

import pytest

from tests.stub_driver import ROOT
from tests.stub_driver.options import CARDS

# These need PyTorch with CUDA, or take the emulator too long.
LEFT_OUT = "not (cublas_is_timed or torch or triton)"


@pytest.mark.sweep
@pytest.mark.long
@pytest.mark.parametrize(
    ("arch", "family"), [("sm_90a", "wgmma"), ("sm_100a", "tcgen05"), ("sm_120a", "tma_mma")]
)
def test_the_runtimes_gpu_tests_pass_in_the_cards_own_family(stub, arch, family):
    stub.configure(**CARDS[arch], shortcut_above=2**25)
    command = [sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider", "-k", LEFT_OUT]
    command.append("tests/runtime/test_on_card.py")
    done = subprocess.run(command, env=stub.env, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert re.search(rf"exact\[{family}-bf16] PASSED", done.stdout)
