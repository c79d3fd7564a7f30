from fractions import Fraction

import numpy as np
import pytest

from mmatune.errors import InputError
from mmatune.isa.types import TYPES
from mmatune.verify.numerics import dot, fma, is_recorded
from tests.shared_data import SHARED, needs_shared

ARCHS = {"a100": "sm_80", "ada": "sm_89", "h100": "sm_90a", "h200": "sm_90", "b200": "sm_100a"}
FP8 = {"arch": "sm_90a", "family": "wgmma", "dtype": "e4m3", "acc": "f32"}
HALF = {"arch": "sm_90a", "family": "wgmma", "dtype": "f16", "acc": "f32"}


@needs_shared
@pytest.mark.parametrize(("folder", "sets"), [("numerics", 32), ("blackwell", 8)])
def test_every_recorded_vector_matches_bit_for_bit(folder, sets):
    files = sorted((SHARED / folder / "vectors").glob("*.npz"))
    assert len(files) >= sets
    for file in files:
        card, family, dtype, acc = file.stem.split("_")
        assert is_recorded(ARCHS[card], family)
        bits = np.load(file)
        a, b = (bits[name].view(TYPES[dtype].storage).astype(np.float64) for name in "ab")
        c = bits["c"].view(TYPES[acc].storage).astype(np.float64)
        d = dot(a, b, c, arch=ARCHS[card], family=family, dtype=dtype, acc=acc)
        np.testing.assert_array_equal(
            d.astype(TYPES[acc].storage).view(bits["d"].dtype), bits["d"], file.name
        )


def test_fp8_products_vanish_beside_a_large_accumulator():
    ones = np.ones(32)
    assert dot(ones, ones, 8192.0, **FP8) == 8224
    assert dot(ones, ones, 16384.0, **FP8) == 16384


def test_emulated_fp8_mma_on_hopper_keeps_what_wgmma_drops():
    ones = np.ones(32)
    assert dot(ones, ones, 16384.0, **FP8 | {"family": "mma"}) == 16416
    assert dot(ones, ones, 16384.0, **FP8 | {"family": "mma", "arch": "sm_89"}) == 16384


def test_a_long_chain_equals_its_instructions_one_by_one():
    rng = np.random.default_rng(0)
    a, b = TYPES["e4m3"].round(rng.standard_normal((2, 50, 200)))
    c = np.zeros(50)
    for k in range(0, 200, 32):
        c = dot(a[:, k : k + 32], b[:, k : k + 32], c, **FP8)
    np.testing.assert_array_equal(dot(a, b, 0.0, **FP8), c)


@pytest.mark.parametrize(
    ("dtype", "spread"), [("bf16", 28), ("tf32", 28), ("f16", 12), ("e5m2", 12), ("e4m3", 0)]
)
def test_a_sum_is_the_same_beside_one_that_float32_cannot_take(dtype, spread):
    rng, kind = np.random.default_rng(0), TYPES[dtype]
    values = rng.uniform(-2, 2, (2, 400, 64)) * 2.0 ** rng.integers(-spread, spread + 1, (2, 400, 64))
    a, b = kind.round(values * (rng.random(values.shape) < 0.9))
    a[1] = b[1] = 2 - 2.0**-kind.fraction_bits  # the largest terms that there are
    c = TYPES["f32"].round(rng.standard_normal(400) * 2.0 ** rng.integers(-140, 120, 400)) * (
        np.arange(400) > 200
    )
    where = {"arch": "sm_100a", "family": "tcgen05", "dtype": dtype, "acc": "f32"}
    alone = dot(a[1:], b[1:], c[1:], **where)
    a[0, 0] = np.nan
    np.testing.assert_array_equal(dot(a, b, c, **where), [np.nan, *alone])


def test_broadcasting_makes_a_matrix_product():
    rng = np.random.default_rng(1)
    a, b = rng.integers(-3, 4, (5, 40)), rng.integers(-3, 4, (7, 40))
    np.testing.assert_array_equal(dot(a[:, None], b[None], 0.0, **HALF), a @ b.T)


def test_a_shallow_instruction_converts_more_often():
    a = np.zeros(16)
    a[[0, 8]] = 2.0**-12
    options = HALF | {"family": "mma"}
    assert dot(a, a, 1.0, **options) == 1 + 2.0**-23
    assert dot(a, a, 1.0, depth=8, **options) == 1


@pytest.mark.parametrize(
    ("a", "b", "c", "expected"),
    [
        ([np.inf, 1], [1, 1], 0, np.inf),
        ([np.inf, 1], [0, 1], 0, np.nan),
        ([np.inf, -np.inf], [1, 1], 0, np.nan),
        ([1, 1], [1, 1], -np.inf, -np.inf),
        ([np.nan, 1], [0, 1], 0, np.nan),
        ([2.0**-24, 0], [2.0**-24, 0], 0, 2.0**-48),
    ],
)
def test_special_values(a, b, c, expected):
    np.testing.assert_array_equal(dot(a, b, c, **HALF), expected)


def test_overflow_and_zero():
    wide = HALF | {"dtype": "bf16"}
    assert dot([2.0**64], [2.0**64], 0.0, **wide) == np.inf
    assert dot([2.0**100, 2.0**100], [2.0**100, -(2.0**100)], 0.0, **wide) == 0
    assert dot([15.0], [1.0], 65504.0, **HALF | {"acc": "f16"}) == 65504
    assert dot([16.0], [1.0], 65504.0, **HALF | {"acc": "f16"}) == np.inf
    assert not np.signbit(dot([-0.0], [1.0], -0.0, **HALF))


def test_tf32_inputs_are_truncated():
    assert dot([1 + 2.0**-10 - 2.0**-23], [1.0], 0.0, **HALF | {"dtype": "tf32"}) == 1


def test_integers_wrap_or_saturate():
    options = HALF | {"dtype": "s8", "acc": "s32"}
    assert dot([2.0], [1.0], 2.0**31 - 1, **options) == -(2**31) + 1
    assert dot([2.0], [1.0], 2.0**31 - 1, satfinite=True, **options) == 2**31 - 1


def test_fma_rounds_once():
    rng = np.random.default_rng(2)
    a, b = rng.standard_normal((2, 600)) * 2.0 ** rng.choice([0, 0, -520, 450], (2, 600))
    c = -a * b * rng.choice([1, 1 + 2.0**-52, 0.3, 2.0**53], 600)
    expected = [float(Fraction(x) * Fraction(y) + Fraction(z)) for x, y, z in zip(a, b, c, strict=True)]
    np.testing.assert_array_equal(fma(a, b, c), expected)
    assert (a * b + c != expected).any()
    x = 1 + 2.0**-30
    assert dot([x], [x], -(x * x), arch="sm_80", family="mma", dtype="f64", acc="f64") == 2.0**-60


@pytest.mark.parametrize(
    "change", [{"arch": "sm_75"}, {"arch": "sm_80"}, {"family": "wmma"}, {"acc": "s32"}, {"b_dtype": "f16"}]
)
def test_an_instruction_that_does_not_exist_is_refused(change):
    with pytest.raises(InputError, match="sm_"):
        dot([1.0], [1.0], 0.0, **FP8 | change)
