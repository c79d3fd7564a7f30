import numpy as np
import pytest

from mmatune.isa.types import TYPES
from mmatune.problem import parse_problem
from mmatune.verify.compare import compare, random_inputs, stored
from mmatune.verify.numerics import dot


def tensor_core_product(problem, a, b, arch="sm_90a", family="wgmma"):
    x, y = a.astype(np.float64), b.astype(np.float64).T
    total = dot(x[:, None], y[None], 0.0, arch=arch, family=family, dtype=problem.a, acc=problem.acc)
    return TYPES[problem.out].encode(total)


@pytest.mark.parametrize("distribution", ["normal", "uniform", "integers"])
@pytest.mark.parametrize(
    ("dtype", "acc", "arch", "family"),
    [
        ("bf16", "f32", "sm_90a", "wgmma"),
        ("e4m3", "f32", "sm_90a", "wgmma"),
        ("e5m2", "f32", "sm_89", "mma"),
        ("f16", "f16", "sm_80", "mma"),
        ("tf32", "f32", "sm_80", "mma"),
        ("s8", "s32", "sm_80", "mma"),
    ],
)
def test_the_cards_arithmetic_passes_and_a_dropped_step_fails(dtype, acc, arch, family, distribution):
    problem = parse_problem("24x24x512", dtype, acc=acc, out_dtype=acc)
    a, b = random_inputs(problem, 0, distribution)
    assert compare(tensor_core_product(problem, a, b, arch, family), a, b, problem).ok
    short = tensor_core_product(problem, a[:, 64:], b[64:], arch, family)
    assert not compare(short, a, b, problem).ok


def test_a_long_sum_passes_in_either_order_but_not_without_one_tile():
    problem = parse_problem("16x16x32768", "f16")
    a, b = random_inputs(problem, 1)
    assert compare(tensor_core_product(problem, a, b), a, b, problem).ok
    assert compare(tensor_core_product(problem, a[:, ::-1], b[::-1]), a, b, problem).ok
    assert not compare(tensor_core_product(problem, a[:, 64:], b[64:]), a, b, problem).ok


@pytest.mark.parametrize("spoil", [lambda x: x * 1.02, lambda x: np.nan, lambda x: np.inf])
def test_one_wrong_element_fails_and_is_named(spoil):
    problem = parse_problem("16x16x256", "bf16")
    a, b = random_inputs(problem, 2)
    got = tensor_core_product(problem, a, b)
    got[3, 5] = spoil(float(got[3, 5]))
    result = compare(got, a, b, problem)
    assert not result.ok
    assert "1 of 256" in result.detail
    assert "[3, 5]" in result.detail


def test_a_small_error_in_every_fp8_element_fails():
    problem = parse_problem("24x24x32768", "e4m3")
    a, b = random_inputs(problem, 1)
    right = tensor_core_product(problem, a, b)
    assert compare(right, a, b, problem).ok
    assert not compare(tensor_core_product(problem, a[:, 128:], b[128:]), a, b, problem).ok
    assert not compare(TYPES["bf16"].encode(right.astype(np.float64) * 0.94), a, b, problem).ok


def test_inputs_lie_in_memory_as_the_layout_says():
    problem = parse_problem("8x24x16", a_layout="col", b_layout="row")
    a, b = random_inputs(problem, 0)
    assert (a.shape, b.shape) == ((8, 16), (16, 24))
    np.testing.assert_array_equal(stored(problem, "a", a), a.T)
    np.testing.assert_array_equal(stored(problem, "b", b), b)
