import numpy as np
import pytest

from mmatune.errors import InputError
from mmatune.isa.types import TYPES
from mmatune.problem import parse_problem
from mmatune.verify.compare import Reference
from mmatune.verify.emulator.gemm.computed import ComputedOperand
from mmatune.verify.operands import as_operands, from_memory, random_operands, to_memory

PROBLEMS = [
    parse_problem("5x131x133", "s4", beta=2, bias=True, lda=140),
    parse_problem("5x131x133", "u4", a_layout="col", b_layout="row", batch=2),
    parse_problem("5x131x133", "e4m3", scales="block", beta=0.5, batch=3, ldb=134, ldd=200),
    parse_problem("5x131x133", "e5m2", scales="row", b_layout="row"),
    parse_problem("5x131x133", "f64", bias=True, a_layout="col", lda=7),
]


@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_operands_come_back_from_memory(problem):
    operands = random_operands(problem, 0)
    assert tuple(operands) == problem.inputs
    assert (operands["a"].shape, operands["b"].shape) == ((problem.batch, 5, 133), (problem.batch, 133, 131))
    for tensor, array in operands.items():
        raw = to_memory(problem, tensor, array)
        assert (raw.dtype, raw.shape) == (np.uint8, (problem.tensor(tensor).nbytes,))
        back = from_memory(problem, tensor, raw.tobytes())
        assert back.dtype == array.dtype == problem.tensor(tensor).dtype.storage
        np.testing.assert_array_equal(back.astype(float), array.astype(float))


@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_a_computed_operand_is_what_its_bytes_say(problem):
    for tensor in problem.inputs:
        operand = ComputedOperand(problem, tensor, 0)
        whole = from_memory(problem, tensor, operand.read(np.arange(problem.tensor(tensor).nbytes), 1))
        picked = operand.pick(len(whole) - 1, None, None)
        np.testing.assert_array_equal(picked.astype(float), whole[-1].astype(float))


def test_nibbles_go_low_first_and_padding_is_poison():
    odd = parse_problem("2x1x3", "s4", lda=6)
    raw = to_memory(odd, "a", np.array([[1, -2, 3], [-8, 0, 7]]))
    assert raw.tobytes().hex() == "e17377087777"
    padded = parse_problem("2x1x3", "bf16", a_layout="col", lda=3)
    rows = to_memory(padded, "a", np.arange(6.0).reshape(2, 3)).view(TYPES["bf16"].storage).astype(float)
    np.testing.assert_array_equal(rows, [0, 3, np.nan, 1, 4, np.nan, 2, 5, np.nan])


@pytest.mark.parametrize("distribution", ["normal", "uniform", "integers"])
@pytest.mark.parametrize(("dtype", "options"), [("f16", {}), ("e4m3", {"scales": "block"})])
def test_an_f16_output_stays_in_range(dtype, options, distribution):
    problem = parse_problem("16x16x16384", dtype, out_dtype="f16", beta=1e-3, bias=True, **options)
    assert np.abs(Reference.of(problem, random_operands(problem, 0, distribution)).exact).max() < 65504


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"scale_a": 1.0}, "'scale_a'.*a, b, bias"),
        ({"b": np.zeros((3, 4))}, r"B .*\(3, 4\).*\(4, 3\)"),
        ({"a": np.full((2, 4), 8)}, "A .* 8.* s4"),
        ({"bias": [0.5, 0, 0]}, "bias .* 0.5.* s32"),
        ({"bias": [1j, 0, 0]}, "bias .*complex128"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(given, complaint):
    with pytest.raises(InputError, match=complaint):
        as_operands(parse_problem("2x3x4", "s4", bias=True), given)
