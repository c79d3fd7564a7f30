"""Launches drafted from PTX alone, against those that their compilers made."""

import pytest
from msgspec.structs import replace

from mmatune.emulation_records import UNREAD
from mmatune.launch import parse_launch
from mmatune.verify.drafting import Answers, draft
from mmatune.verify.emulator import emulate
from tests.shared_data import SHARED, needs_shared
from tests.verify.emulator.test_compiled import TRITON, cute_ptx, nvcc, triton, without
from tests.verify.sweeps import swept


def drafted(ptx, shape, settings=""):
    return draft(ptx, shape, Answers.parse([settings]))


def values(result):
    return {each.name: each.value for each in result.fields}


@needs_shared
@pytest.mark.parametrize(
    "name", swept([path.stem for path in TRITON], "sm80_f16", "sm90_tma_mn_store_ragged")
)
def test_tritons_launches_are_found_with_no_question(name):
    assert_found(*triton(name))


@needs_shared
@pytest.mark.parametrize(
    "name", swept(["sm120_nvfp4", "sm120_mxfp8", "sm100_mxfp4", "sm100_clc", "sm100_pair"], "sm120_nvfp4")
)
def test_blackwells_types_and_scales_are_found_too(name):
    path = SHARED / "blackwell" / "kernels" / f"{name}.ptx"
    assert_found(path.read_text(), parse_launch(path.with_suffix(".json").read_text()))


def assert_found(ptx, launch):
    result = drafted(ptx, launch.problem.shape)
    own = {each.name for each in result.fields if UNREAD in each.basis or each.value == "alpha"}
    pairs = enumerate(zip(result.launch.params, launch.params, strict=True))
    params = tuple(ours if f"param{index}" in own else theirs for index, (ours, theirs) in pairs)
    problem = replace(launch.problem, alpha=result.launch.problem.alpha)
    assert result.launch == replace(launch, params=params, problem=problem)
    assert result.trial.ok


@needs_shared
@pytest.mark.parametrize(("name", "removed"), [("sm80_f16", "bar.sync"), ("sm90_tma_f16", "wgmma.fence")])
def test_a_broken_kernel_gets_the_launch_of_the_right_one(name, removed):
    ptx, launch = triton(name)
    right, broken = (drafted(text, launch.problem.shape) for text in (ptx, without(ptx, removed)))
    assert broken.launch == right.launch and broken.trial.faults


@pytest.mark.sweep
def test_blas_order_and_a_block_of_two_axes():
    ptx = nvcc("tiled.cu", "-arch=sm_80")
    result = drafted(ptx, "40x50x33", "entry=tiled alpha=0.5 lda=40")
    found = values(result)
    assert [found[f"param{index}"] for index in range(10)] == [
        *"mnk",
        "alpha",
        "a",
        "lda",
        "b",
        "ldb",
        "c",
        "ldd",
    ]
    assert {each.name for each in result.fields if each.assumed} == {"block", "edges", "param3"}
    assert (result.launch.block, result.launch.grid) == ((16, 16, 1), (4, 3, 1))
    assert emulate(ptx, result.launch).ok


@pytest.mark.sweep
def test_all_that_is_missing_is_asked_for_at_once_and_c_may_be_updated_in_place():
    ptx = nvcc("tiled.cu", "-arch=sm_80")
    first = drafted(ptx, "20x24x9", "entry=naive")
    assert first.launch is None
    assert [each.partition("=")[0] for each in first.missing] == ["--set block", "--set param7"]
    launch = drafted(ptx, "20x24x9", "entry=naive block=8,8 param7=bias alpha=2 beta=0.5").launch
    assert emulate(ptx, launch).ok
    lacking = emulate(ptx, replace(launch, grid=(2, 3, 1)), diagnose=True)
    assert lacking.diagnosis.unwritten == "rows 16-19, all columns"


NAIVE = "entry=naive block=8,8 param7=bias"


@pytest.mark.parametrize(
    ("combined", "settings", "is_right"),
    swept(
        [
            ("beta * sum + alpha * old", "", False),
            ("alpha * sum + beta * old", "", True),
            ("sum + beta * old", "", False),
            ("alpha * sum + old", "", False),
            ("alpha * sum", "", False),
            ("sum", "", False),
            ("alpha * (sum + beta * old)", "", False),
            ("beta * sum + alpha * old", "param3=beta", True),
            ("alpha * sum", "param6=0", True),
        ],
        ("beta * sum + alpha * old", "", False),
    ),
)
def test_a_kernel_that_exchanges_or_ignores_alpha_and_beta_fails(combined, settings, is_right):
    ptx = nvcc("tiled.cu", "-arch=sm_80", f"-DCOMBINED={combined}")
    result = drafted(ptx, "20x24x9", f"{NAIVE} {settings}")
    assert result.trial.ok == emulate(ptx, result.launch).ok == is_right


@needs_shared
@pytest.mark.sweep
def test_a_lone_float_that_is_never_read_is_alpha_only_if_the_user_says_so():
    ptx, launch = triton("sm80_f16")
    plain = drafted(ptx, launch.problem.shape)
    assert plain.trial.ok and "param6" in {each.name for each in plain.fields if each.assumed}
    assert not drafted(ptx, launch.problem.shape, "param6=alpha").trial.ok


@pytest.mark.sweep
def test_two_floats_with_no_addend_are_asked_for():
    result = drafted(nvcc("tiled.cu", "-arch=sm_80", "-DCOMBINED=alpha * beta * sum"), "20x24x9", NAIVE)
    assert [each.partition("=")[0] for each in result.missing] == ["--set param3", "--set param6"]


@pytest.mark.heavy
def test_cute_with_multicast():
    result = drafted(cute_ptx(), "256x128x320", "entry=hopper")
    assert [values(result)[name] for name in ("grid", "box0", "box1")] == ["4,2,1", "64,64", "64,32"]
    assert emulate(cute_ptx(), result.launch).ok
