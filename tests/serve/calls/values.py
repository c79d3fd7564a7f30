"""What a call computes, from each kind of array."""

import os
from pathlib import Path

import numpy as np
import pytest

import mmatune
from mmatune.runtime import driver
from tests.serve import producer
from tests.serve.bundles import MMA, WGMMA, released_bundle
from tests.serve.calls import FP8, FUSED, NIBBLES, Case
from tests.serve.producer import OldArray, element, fill, in_bytes, output


def test_the_product_is_numpys_and_every_capsule_is_deleted(plain):
    case = Case(plain)
    assert plain(case.a, case.b, case.out) is case.out
    assert not producer.exported
    a, b = (case.values[name].astype(float) for name in "ab")
    np.testing.assert_allclose(output(plain.problem, case.out).astype(float), a @ b, rtol=2**-8, atol=1e-4)


PROBLEMS = {
    "one row": (WGMMA, "1x16x16", "f16", {}),
    "a batch with padding": (WGMMA, "5x9x37", "bf16", {"lda": 40, "ldb": 48, "ldd": 24, "batch": 2, **FUSED}),
    "a column-major A of odd stride": (
        f"{WGMMA} swizzle=32",
        "33x16x24",
        "bf16",
        {"a_layout": "col", "lda": 57, "b_layout": "row"},
    ),
    "a cluster": (f"{WGMMA} cluster=2x1", "70x16x16", "bf16", {}),
    "tensor scales": (FP8, "5x8x32", "e5m2", {"scales": "tensor"}),
    "row scales, transposed": (
        FP8,
        "5x8x33",
        "e4m3",
        {"scales": "row", "batch": 2, "b_layout": "row", "ldb": 99},
    ),
    "block scales": (FP8, "3x130x272", "e4m3", {"scales": "block", "out_dtype": "f32"}),
    "four bits": (NIBBLES, "5x8x33", "s4", {"b_dtype": "u4", "alpha": -3}),
    "tf32": ("family=mma instr=16x8x8 tile=16x8x16 warps=1x1 swizzle=64 stages=2", "5x8x16", "tf32", {}),
    "f64": (
        "family=mma instr=8x8x4 tile=8x8x8 warps=1x1 swizzle=64 stages=2",
        "5x8x8",
        "f64",
        {"alpha": 0.1},
    ),
}


@pytest.mark.parametrize(("settings", "shape", "dtype", "options"), PROBLEMS.values(), ids=PROBLEMS)
def test_each_kind_of_problem(load, settings, shape, dtype, options):
    with load(settings, shape, dtype, **options) as kernel:
        case = Case(kernel)
        case.check(case.run())


def test_four_bit_elements_may_come_as_bytes_but_not_one_to_a_byte(load):
    case = Case(load(NIBBLES, "5x8x33", "s4", b_dtype="u4", alpha=-3))
    case.check(case.run(a=in_bytes(case.a), b=in_bytes(case.b).but(element=(1, 4, 2))))
    with pytest.raises(mmatune.InputError, match=r"^a .*4-bit.*packed"):
        case.run(a=case.a.but(flags=producer.PADDED))
    with pytest.raises(mmatune.InputError, match=r"shape \(5, 33\).*\(5, 17\)"):
        case.run(a=case.a.but(element=element("s8")))


def test_a_released_bundle_runs(tmp_path):
    folder = released_bundle(tmp_path / "old")
    cache = Path(os.environ["XDG_CACHE_HOME"], "mmatune")  # where the stub looks for a cubin's PTX
    for suffix in ("ptx", "cubin"):
        (cache / f"released.{suffix}").write_bytes((folder / f"kernel.{suffix}").read_bytes())
    case = Case(mmatune.load(str(folder)))
    case.check(case.run())


def test_old_capsules_null_strides_offsets_and_managed_memory(plain):
    case = Case(plain, kind=OldArray)
    a = case.a.but(data=case.a.data - 6, byte_offset=6, strides=None)
    case.check(case.run(a=a, b=case.b.but(place=(13, 0))))


def test_axes_of_extent_one_may_have_any_stride(load, fused):
    case = Case(load(WGMMA, "1x16x16", "f16"))
    case.check(case.run(a=case.a.but(strides=(1, 1)), out=case.out.but(shape=(1, 1, 16), strides=(7, 0, 1))))
    case = Case(fused)
    case.check(
        case.run(bias=case.bias.but(shape=(16,), strides=(1,)), a=case.a.but(flags=producer.READ_ONLY))
    )


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        (f"{MMA} split_k=2", "17x9x64"),
        (f"{WGMMA} split_k=2 reduce=cluster", "20x16x128"),
        (f"{WGMMA} swap=yes", "20x9x16"),
        ("family=wmma instr=16x16x16 tile=16x16x32 warps=1x1 swizzle=none stages=2", "17x18x32"),
    ],
)
def test_the_addend_may_be_the_output(load, settings, shape):
    case = Case(load(settings, shape, beta=2))
    case.check(case.run(out=case.addend))


def test_the_output_may_be_other_columns_of_an_inputs_matrix(load):
    case = Case(load(MMA, "5x8x16", lda=24, ldd=24))
    whole = driver.allocate(5 * 48)
    a, out = case.a.but(data=whole), case.out.but(data=whole + 32)
    fill(a, case.problem, "a", case.values["a"])
    case.check(case.run(a=a, out=out))
    for start in (16, 48):
        with pytest.raises(mmatune.InputError, match="out overlaps a"):
            case.run(a=a, out=out.but(data=whole + start))
