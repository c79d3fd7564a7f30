"""A user's own inputs never make a check that could not have failed."""

import re

import numpy as np
import pytest

from mmatune.codegen import generate
from mmatune.isa.types import TYPES
from mmatune.problem import parse_problem
from mmatune.verify.accuracy import data_for
from mmatune.verify.emulator import emulate
from mmatune.verify.operands import as_operands
from mmatune.verify.probes import ON_A_PROBE
from tests.kernels import losing_the_end_of_k, plan_for

RNG = np.random.default_rng(0)


def plan_of(shape, dtype, tile_k=64, **options):
    depth = 256 // TYPES[dtype].bits
    return plan_for(
        f"instr=64x16x{depth} tile=64x16x{tile_k} warps=4x1 stages=2 swizzle=64", shape, dtype, **options
    )


@pytest.mark.parametrize("lost", [0, 128])
def test_an_output_that_overflows_is_never_ok(lost):
    plan = plan_of("16x16x256", "f16")
    inputs = RNG.uniform(0, 60, (16, 256)), RNG.uniform(0, 60, (256, 16))
    run = emulate(generate(plan), losing_the_end_of_k(plan.launch(), lost), inputs=inputs)
    assert not run.ok
    assert re.search("256 of 256 .*f16.*65504", run.comparison.detail)


@pytest.mark.parametrize(("value", "named"), [(np.nan, "A .*NaN"), (-np.inf, "A .*infinity")])
def test_an_input_that_is_not_finite_is_named(value, named):
    plan, a = plan_of("1x16x64", "bf16"), np.ones((1, 64))
    a[0, 5] = value
    run = emulate(generate(plan), plan.launch(), inputs={"a": a})
    assert not run.ok and re.search(named, run.comparison.detail)


def test_an_accumulator_that_overflows_is_named():
    plan = plan_of("2x16x64", "f16", acc="f16", out_dtype="f32")
    run = emulate(generate(plan), plan.launch(), inputs=(np.full((2, 64), 60), np.full((64, 16), 60)))
    assert not run.ok and re.search("f16.*65504", run.comparison.detail)


@pytest.mark.parametrize("options", [{}, {"relu": True}], ids=["zeros", "negative"])
def test_inputs_that_hide_the_product_do_not_pass_a_wrong_kernel(options):
    plan = plan_of("16x16x128", "bf16", **options)
    inputs = np.full((16, 128), -len(options)), np.ones((128, 16))
    assert emulate(generate(plan), plan.launch(), inputs=inputs).ok
    run = emulate(generate(plan), losing_the_end_of_k(plan.launch(), 64), inputs=inputs)
    assert (run.ok, run.comparison.detail.startswith(ON_A_PROBE)) == (False, True)


@pytest.mark.parametrize(
    ("dtype", "options", "uniform"), [("bf16", {}, True), ("f16", {"acc": "f16"}, False), ("e4m3", {}, False)]
)
@pytest.mark.sweep
def test_one_lost_step_of_a_long_sum_shows(dtype, options, uniform):
    plan = plan_of("4x16x32768", dtype, tile_k=256, **options)
    inputs = (RNG.random((4, 32768)), RNG.random((32768, 16))) if uniform else None
    run = emulate(generate(plan), losing_the_end_of_k(plan.launch(), 16), inputs=inputs)
    assert (run.ok, run.faults, run.comparison.detail.startswith(ON_A_PROBE)) == (False, (), True)


@pytest.mark.parametrize("dtype", ["e4m3", "e5m2", "f16", "bf16", "tf32"])
def test_the_emulator_and_the_error_model_round_alike(tmp_path, dtype):
    row = (RNG.standard_normal((1, 64)) * np.geomspace(1e-4, 1e6, 64)).astype(np.float32)
    row[0, 0] = 500
    np.save(path := tmp_path / "x.npy", row)
    problem = parse_problem("1x1x64", dtype)
    emulated = as_operands(problem, {"a": row})["a"].astype(np.float64)
    assert np.array_equal(emulated, data_for(problem, f"{path},{path}").sample()[0].values)
    assert np.isfinite(emulated).all()


def test_one_clipped_value_of_a_large_file_is_counted(tmp_path):
    values = np.ones((4096, 32), np.float32)
    values[1234, 5], values[7, 7] = 500, 460  # which rounds to 448
    np.save(path := tmp_path / "x.npy", values)
    assert re.search(r"\(1 .*e4m3.*448", str(data_for(parse_problem("8x8x32", "e4m3"), f"{path},{path}")))
