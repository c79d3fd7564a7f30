"""The PTX and launch of seeded configs of every family stay as they were recorded."""

import hashlib
from pathlib import Path

import msgspec
import pytest

from mmatune.codegen import generate
from mmatune.config import Config, parse_pins
from mmatune.isa.gpus import GPUS
from mmatune.plan import Plan
from mmatune.problem import Problem


@pytest.mark.sweep
def test_every_recorded_kernel_is_unchanged():
    for line in Path(__file__).with_name("digests.tsv").read_text().splitlines():
        digest, gpu, pdl, problem, settings = line.split("\t")
        config = msgspec.convert(parse_pins([settings]), Config)
        plan = Plan(msgspec.json.decode(problem, type=Problem), config, GPUS[gpu], pdl == "1")
        made = generate(plan).encode() + msgspec.json.encode(plan.launch())
        assert hashlib.sha256(made).hexdigest()[:16] == digest, line
