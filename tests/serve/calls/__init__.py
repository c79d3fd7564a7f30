"""Calls of loaded kernels. Only a new process can find the stub, so test_load.py runs these modules in one.

That process takes this one as a plugin, for its fixtures.
"""

import json
import os
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import mmatune
from mmatune.runtime import driver
from mmatune.verify.compare import Reference
from mmatune.verify.operands import random_operands
from tests.kernels import plan_for
from tests.serve import producer
from tests.serve.bundles import MMA, WGMMA, bundle_for
from tests.serve.producer import Array, call, fill, output, put
from tests.stub_driver.options import FOLDER_VARIABLE

FP8 = "family=mma instr=16x8x32 tile=16x16x128 warps=1x1 stages=2 promote_k=128"
NIBBLES = "family=mma instr=8x8x32 tile=8x8x64 warps=1x1 swizzle=32 stages=2"
FUSED = {"alpha": -0.5, "beta": 2, "bias": True, "relu": True}


@contextmanager
def watching():
    """The driver calls that are made meanwhile."""
    path, entries = Path(os.environ[FOLDER_VARIABLE], "log.jsonl"), []
    start = path.stat().st_size
    yield entries
    entries += map(json.loads, path.read_bytes()[start:].splitlines())


def capture(stream, work):
    """In the strictest mode, which is PyTorch's default."""
    call("cuStreamBeginCapture", stream, producer.cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
    try:
        work()
    finally:
        graph = call("cuStreamEndCapture", stream)
    return call("cuGraphInstantiate", graph, 0)


def named(entries, *names):
    return [entry for entry in entries if entry["call"] in names]


@pytest.fixture(scope="session", autouse=True)
def context():
    driver.initialise()
    driver.enter_context(0)


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    def load(*arguments, **options):
        return mmatune.load(bundle_for(plan_for(*arguments, **options), tmp_path_factory.mktemp("bundle")))

    return load


@pytest.fixture(scope="session")
def plain(load):
    return load(WGMMA, "24x16x40")


@pytest.fixture(scope="session")
def fused(load):
    return load(MMA, "24x16x40", **FUSED)


@pytest.fixture(scope="session")
def split(load):
    """It has a repacking launch, packed copies and a workspace."""
    return load(f"{MMA} split_k=2", "9x8x67")


class Case:
    def __init__(self, kernel, seed=0, kind=Array):
        self.kernel, self.problem = kernel, kernel.problem
        self.values = random_operands(self.problem, seed)
        self.arrays = {name: put(self.problem, name, each, kind) for name, each in self.values.items()}
        self.arrays["out"] = put(self.problem, "c", kind=kind)
        vars(self).update(self.arrays)

    def run(self, **changes):
        return self.kernel(**self.arrays | changes)

    def refill(self, seed, *where):
        self.values = random_operands(self.problem, seed)
        for name, each in self.values.items():
            fill(self.arrays[name], self.problem, name, each, *where)

    def check(self, out=None, stream=1):
        for product, got in enumerate(output(self.problem, out or self.out, stream)):
            comparison = Reference.of(self.problem, self.values, product).compare(got)
            assert comparison.ok, comparison.detail

    def is_untouched(self):
        return np.isnan(output(self.problem, self.out).astype(float)).all()
