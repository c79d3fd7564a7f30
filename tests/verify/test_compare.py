import numpy as np
import pytest
from msgspec.structs import replace

from mmatune.errors import InputError
from mmatune.isa.types import TYPES
from mmatune.problem import ACTIVATIONS, Activation, parse_problem
from mmatune.verify.compare import Reference
from mmatune.verify.numerics import dot
from mmatune.verify.operands import random_operands
from mmatune.verify.summation import Summation
from tests.kernels import random_inputs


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
    assert Reference(a, b, problem).compare(tensor_core_product(problem, a, b, arch, family)).ok
    short = tensor_core_product(problem, a[:, 64:], b[64:], arch, family)
    assert not Reference(a, b, problem).compare(short).ok


@pytest.mark.sweep
def test_a_long_sum_passes_in_either_order_but_not_without_one_tile():
    problem = parse_problem("16x16x32768", "f16")
    a, b = random_inputs(problem, 1)
    assert Reference(a, b, problem).compare(tensor_core_product(problem, a, b)).ok
    assert Reference(a, b, problem).compare(tensor_core_product(problem, a[:, ::-1], b[::-1])).ok
    assert not Reference(a, b, problem).compare(tensor_core_product(problem, a[:, 64:], b[64:])).ok


@pytest.mark.parametrize("spoil", [lambda x: x * 1.02, lambda x: np.nan, lambda x: np.inf])
def test_one_wrong_element_fails_and_is_named(spoil):
    problem = parse_problem("16x16x256", "bf16")
    a, b = random_inputs(problem, 2)
    got = tensor_core_product(problem, a, b)
    got[3, 5] = spoil(float(got[3, 5]))
    result = Reference(a, b, problem).compare(got)
    assert not result.ok
    assert "1 of 256" in result.detail
    assert "[3, 5]" in result.detail


@pytest.mark.sweep
def test_a_small_error_in_every_fp8_element_fails():
    problem = parse_problem("24x24x32768", "e4m3")
    a, b = random_inputs(problem, 1)
    right = tensor_core_product(problem, a, b)
    assert Reference(a, b, problem).compare(right).ok
    assert not Reference(a, b, problem).compare(tensor_core_product(problem, a[:, 128:], b[128:])).ok
    assert not Reference(a, b, problem).compare(TYPES["bf16"].encode(right.astype(np.float64) * 0.94)).ok


def test_inputs_lie_in_memory_as_the_layout_says():
    problem = parse_problem("8x24x16", a_layout="col", b_layout="row")
    a, b = random_inputs(problem, 0)
    assert (a.shape, b.shape) == ((8, 16), (16, 24))
    assert a.T.flags.c_contiguous and b.flags.c_contiguous


def fused_result(problem, operands, promote_k=None, split_length=None, depth=None):
    """The last product of the batch, as a kernel for Ada makes it."""
    a, b = (operands[t][-1].astype(np.float64) for t in "ab")
    summation = Summation("sm_89", "mma", problem.a, problem.b, problem.acc, promote_k, split_length, depth)
    work = TYPES[problem.epilogue.work_type].storage.type
    scales = [operands[t][-1] for t in ("scale_a", "scale_b") if t in operands]
    if problem.scales == "block":
        total = summation.product(a, b.T, scales[0].T, np.repeat(scales[1], 128, axis=0)[: problem.n])
    else:
        total = summation.product(a, b.T)
    total = total.astype(work)
    if problem.scales in ("tensor", "row"):
        total = total * (scales[0].T * scales[1])
    total = work(problem.alpha) * total
    if problem.beta:
        total += work(problem.beta) * operands["addend"][-1].astype(work)
    if problem.bias:
        total += operands["bias"][0].astype(work)
    activation = problem.epilogue.activation
    return TYPES[problem.out].encode(activation.reference(total) if activation else total)


@pytest.mark.parametrize("distribution", ["normal", "uniform", "integers"])
@pytest.mark.parametrize(
    ("dtype", "options", "order"),
    [
        ("bf16", {"relu": True}, {"split_length": 128}),
        ("f16", {"acc": "f16"}, {"depth": 4}),
        ("f16", {"acc": "f16", "out_dtype": "f32"}, {"promote_k": 64, "split_length": 192}),
        ("tf32", {}, {}),
        ("f64", {}, {"split_length": 128}),
        ("s8", {"alpha": -70001, "beta": 3}, {}),
        ("u4", {"out_dtype": "f32"}, {}),
        ("e4m3", {"scales": "tensor"}, {}),
        ("e5m2", {"scales": "row", "out_dtype": "f16"}, {"promote_k": 128}),
        ("e4m3", {"scales": "block", "out_dtype": "f32"}, {"promote_k": 128}),
        ("e4m3", {"scales": "block", "acc": "f16"}, {"promote_k": 64}),
    ],
)
def test_a_fused_result_passes_but_not_with_any_term_amiss(dtype, options, order, distribution):
    problem = parse_problem(
        "6x136x360", dtype, **{"alpha": 0.3, "beta": -0.7, "bias": True, "batch": 2} | options
    )
    operands = random_operands(problem, 0, distribution)
    reference, right = Reference.of(problem, operands, 1), fused_result(problem, operands, **order)
    assert reference.compare(right).ok
    rows, columns = [0, 5], [1, 127, 128]
    assert Reference.of(problem, operands, 1, rows, columns).compare(right[np.ix_(rows, columns)]).ok

    short = operands["a"].copy()
    short[..., 32:64] = 0
    mistakes = [{"a": short}, {"addend": operands["addend"][::-1]}, {"bias": np.zeros_like(operands["bias"])}]
    if distribution != "integers":  # whose scales are few powers of two
        mistakes += [{t: np.roll(operands[t], 1)} for t in problem.inputs if t.startswith("scale")]
    for mistake in mistakes:
        assert not reference.compare(fused_result(problem, operands | mistake, **order)).ok, list(mistake)


def test_a_long_block_scaled_sum_fails_without_one_instruction():
    problem = parse_problem("16x16x7168", "e4m3", scales="block")
    operands = random_operands(problem, 0)
    reference = Reference.of(problem, operands)
    assert reference.compare(fused_result(problem, operands, 128)).ok
    operands["a"][..., -32:] = 0
    assert not reference.compare(fused_result(problem, operands, 128)).ok


def test_a_and_b_alone_do_not_judge_a_result_with_a_bias():
    problem = parse_problem("2x2x2")
    with pytest.raises(InputError, match="bias"):
        Reference(*random_inputs(problem, 0), replace(problem, bias=True))


@pytest.mark.sweep
def test_a_long_sum_in_f16_fails_without_one_step():
    problem = parse_problem("16x16x16384", "f16", acc="f16")
    a, b = random_inputs(problem, 0)
    assert Reference(a, b, problem).compare(tensor_core_product(problem, a, b)).ok
    assert not Reference(a, b, problem).compare(tensor_core_product(problem, a[:, 32:], b[32:])).ok


@pytest.mark.parametrize(("value", "ok"), [(np.nan, False), (np.inf, False), (-np.inf, True)])
def test_relu_of_a_sum_that_is_not_finite_is_checked_only_if_it_is_zero(value, ok):
    problem, a, b = parse_problem("1x1x2", relu=True, alpha=2), np.array([[value, 1]]), np.ones((2, 1))
    verdicts = [Reference(a, b, problem).compare(np.array([[got]])).ok for got in (0.0, 1.0, np.inf, np.nan)]
    assert verdicts == [ok, False, False, False]


def silu(x):
    return x / (1 + np.exp(-x))


@pytest.fixture
def dipping(monkeypatch):
    """An activation that falls before it rises, is steeper than 1 in places, and has an error of its own."""
    activation = Activation("dipping", "SiLU", silu, instructions=4, minimum_at=-1.27846454276, error=2**-12)
    monkeypatch.setitem(ACTIVATIONS, activation.name, activation)
    return activation


def test_the_bounds_of_an_activation_that_dips_hold_all_its_values_and_little_more(dipping):
    ends = np.sort(np.random.default_rng(0).uniform(-4, 2, (2, 100)), axis=0)
    values, (low, high) = silu(np.linspace(*ends, 1001)), dipping.bounds(*ends)
    for margin in (values.min(axis=0) - low, high - values.max(axis=0)):
        assert ((margin >= 0) & (margin < 1e-3)).all()


@pytest.mark.parametrize(("distribution", "k", "share"), [("integers", 32, 0.9), ("normal", 4096, 0)])
def test_the_norm_of_fp8_errors_allows_for_the_activations_own(dipping, distribution, k, share):
    problem = parse_problem(f"16x16x{k}", "e4m3", out_dtype="f32", alpha=2**-4, activation=dipping.name)
    a, b = random_inputs(problem, 0, distribution)
    sums = problem.alpha * tensor_core_product(problem, a, b).astype(np.float64)
    assert Reference(a, b, problem).compare(silu(sums) + share * dipping.error * np.abs(sums)).ok
    assert not Reference(a, b, problem).compare(np.maximum(sums, 0)).ok
    assert not Reference(a, b, problem).compare(silu(sums) * 0.96).ok
