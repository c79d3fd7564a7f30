"""A lost, repeated or misplaced step of K must show at every K and type."""

import numpy as np
import pytest

from mmatune.codegen import generate
from mmatune.errors import InputError
from mmatune.isa.gpus import GPUS
from mmatune.isa.types import TYPES
from mmatune.problem import parse_problem
from mmatune.verify.compare import Reference
from mmatune.verify.emulator import emulate
from mmatune.verify.emulator.gemm.computed import RepeatedOperand
from mmatune.verify.operands import from_memory, random_operands
from mmatune.verify.pattern import pattern_of
from mmatune.verify.probes import normal_shows_a_step, probes
from mmatune.verify.summation import Summation
from tests.kernels import plan_for

KINDS = {
    "bf16": ("bf16", {}),
    "f16 sums": ("f16", {"acc": "f16"}),
    "f16 sums to bf16": ("f16", {"acc": "f16", "out_dtype": "bf16"}),
    "fp8": ("e4m3", {}),
    "fp8 in f16": ("e5m2", {"acc": "f16", "scales": "row"}),
    "block scales": ("e4m3", {"scales": "block"}),
    "fused": ("tf32", {"alpha": 0.3, "beta": 100, "bias": True, "relu": True, "out_dtype": "bf16"}),
    "f64": ("f64", {}),
    "s8 to bf16": ("s8", {"out_dtype": "bf16"}),
    "u8 to bf16": ("u8", {"out_dtype": "bf16"}),
    "u4 to f16": ("u4", {"out_dtype": "f16", "alpha": 40}),
    "a huge alpha": ("f16", {"alpha": 1e6}),
    "a tiny alpha": ("f16", {"alpha": 1e-9}),
}


def mistakes(problem, start):
    """Each makes from the right operands those whose product a faulty kernel gives."""
    step = max(128 // TYPES[problem.a].bits, 4)
    here, there = (slice(at, min(at + step, problem.k)) for at in (start, (start + 5 * step) % problem.k))

    def scaled(operands, factor):
        a = operands["a"].astype(np.float32)
        a[..., here] *= factor
        return operands | {"a": a}

    def misplaced(operands):
        a = operands["a"].copy()
        a[..., here] = a[..., there][..., : here.stop - here.start]
        return operands | {"a": a}

    return [lambda operands: scaled(operands, 0), lambda operands: scaled(operands, 2), misplaced]


def assert_every_mistake_shows(problem, starts):
    out, cases = TYPES[problem.out], [(p, Reference.of(problem, p)) for p in probes(problem, 0)]
    assert all(reference.compare(out.encode(reference.exact)).ok for _, reference in cases)
    for start in starts:
        for number, mistake in enumerate(mistakes(problem, start)):
            results = ((reference, Reference.of(problem, mistake(probe)).exact) for probe, reference in cases)
            assert any(not reference.compare(out.encode(got)).ok for reference, got in results), (
                start,
                number,
            )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "shape",
    [
        pytest.param("16x8x32769", marks=pytest.mark.sweep),
        "1x2x1000",
        pytest.param("8x8x1048576", marks=pytest.mark.heavy),
    ],
)
def test_every_mistake_in_one_step_shows(kind, shape):
    dtype, options = KINDS[kind]
    problem = parse_problem(shape, dtype, **options)
    if problem.k > 2**19 and dtype[0] == "u":  # 64 outputs would need many launches
        problem = problem.resized(16, 16, problem.k // 4)
    assert_every_mistake_shows(problem, (problem.k // 96 * 32, (problem.k - 1) // 32 * 32))


@pytest.mark.parametrize("kind", ["bf16", "f16 sums", "fp8", "fp8 in f16", "block scales"])
@pytest.mark.parametrize(("gpu", "family"), [("h100", "wgmma"), ("l40s", "mma")])
@pytest.mark.sweep
def test_the_tensor_cores_sum_a_probe_exactly(kind, gpu, family):
    dtype, options = KINDS[kind]
    problem = parse_problem("4x4x16384", dtype, **options)
    probe = {name: values[0].astype(np.float64) for name, values in next(probes(problem, 0)).items()}
    block = problem.scales == "block"
    summation = Summation.by(problem, GPUS[gpu], family, 32, 128 if block else None)
    scales = (probe["scale_a"].T, probe["scale_b"].repeat(4, axis=0)) if block else ()
    weights = [each.repeat(128, axis=1) for each in scales] or (1, 1)
    exact = (probe["a"] * weights[0]) @ (probe["b"].T * weights[1]).T
    assert np.array_equal(summation.product(probe["a"], probe["b"].T, *scales), exact)


def test_normal_inputs_are_trusted_only_where_they_show_a_step():
    assert normal_shows_a_step(parse_problem("64x64x1024", "e4m3"))
    assert not normal_shows_a_step(parse_problem("1x1x1024", "bf16"))
    assert not normal_shows_a_step(parse_problem("64x64x32768", "f16", acc="f16"))
    assert not normal_shows_a_step(parse_problem("64x64x32768", "u8", out_dtype="bf16"))


def test_a_product_that_the_output_cannot_show_is_refused_unless_alpha_is_zero():
    with pytest.raises(InputError, match=r"1e-30.*f16"):
        probes(parse_problem("8x8x64", "f16", alpha=1e-30), 0)
    assert len(list(probes(parse_problem("8x8x64", "f16", alpha=0), 0))) == 1


@pytest.mark.parametrize(
    "problem",
    [
        parse_problem("519x530x5", "u4", a_layout="col", b_layout="row", ldb=540, batch=4),
        parse_problem("260x700x130", "e4m3", scales="block", beta=1, bias=True, lda=131),
    ],
    ids=str,
)
def test_a_repeated_operand_is_what_its_bytes_say(problem):
    pattern = pattern_of(problem)
    for tensor, values in random_operands(pattern, 0).items():
        operand = RepeatedOperand(problem, tensor, pattern, values)
        whole = from_memory(problem, tensor, operand.read(np.arange(problem.tensor(tensor).nbytes), 1))
        picked = operand.pick(len(whole) - 1, None, None)
        np.testing.assert_array_equal(picked.astype(float), whole[-1].astype(float))


@pytest.mark.parametrize("shape", ["4096x57344x8192", "8192x8192x28672", "65536x65536x1048576"])
def test_a_pattern_is_small_and_no_wrapped_offset_repeats_it(shape):
    pattern = pattern_of(parse_problem(shape))
    assert pattern.m * pattern.n < 2**17
    assert (pattern.m + pattern.n) * pattern.k <= max(2**23, 36 * pattern.k)
    assert pattern.m % 2 == pattern.n % 2 == 1


@pytest.mark.parametrize(
    "options",
    [{"alpha": 1e4, "out_dtype": "f16"}, {"alpha": -1, "relu": True}],
    ids=["overflow", "all zeros"],
)
def test_a_right_kernel_passes_whatever_alpha_does_to_our_own_inputs(options):
    plan = plan_for("instr=64x16x32 tile=64x16x128 warps=4x1 stages=2", "32x16x256", "u8", **options)
    assert emulate(generate(plan), plan.launch(), inputs={"a": np.zeros((32, 256))}).ok
    assert emulate(generate(plan), plan.launch()).ok
