"""`emulate` on fused, padded, batched and repacked problems."""

import re

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from mmatune.analysis.kernel_files import emulate_files
from mmatune.codegen import generate
from mmatune.errors import InputError
from mmatune.isa.types import TYPES
from mmatune.launch import Launch, Param, Repack
from mmatune.problem import parse_problem
from mmatune.verify.emulator import emulate
from tests.kernels import plan_for

# A thread to an element, with K = 1. `pack` copies A, and `gemm` reads the copy.
PTX = """.version 8.0 .target sm_80 .address_size 64
.visible .entry pack(.param .u64 a, .param .u64 packed) {
  .reg .b32 i; .reg .b64 x, y; .reg .f64 f;
  ld.param.u64 x, [a]; ld.param.u64 y, [packed]; mov.u32 i, %tid.x;
  mad.wide.u32 x, i, 8, x; mad.wide.u32 y, i, 8, y; ld.global.f64 f, [x]; st.global.f64 [y], f;
}
.visible .entry gemm(.param .u64 a, .param .u64 b, .param .u64 c, .param .u64 addend, .param .f64 beta,
                     .param .s32 ldd) {
  .reg .b32 batch, row, column, at; .reg .b64 x, y; .reg .f64 f, g, h, w;
  mov.u32 batch, %ctaid.x; mov.u32 row, %tid.y; mov.u32 column, %tid.x; mad.lo.u32 row, batch, 2, row;
  ld.param.u64 x, [a]; mad.wide.u32 x, row, 8, x; ld.global.f64 f, [x];
  ld.param.u64 x, [b]; mad.lo.u32 at, batch, 3, column; mad.wide.u32 x, at, 8, x; ld.global.f64 g, [x];
  ld.param.s32 at, [ldd]; mad.lo.u32 at, row, at, column;
  ld.param.u64 x, [addend]; mad.wide.u32 x, at, 8, x; ld.global.f64 h, [x];
  ld.param.f64 w, [beta]; mul.f64 h, h, w; fma.rn.f64 h, f, g, h;
  ld.param.u64 y, [c]; mad.wide.u32 y, at, 8, y; st.global.f64 [y], h;
}"""
ONE = (1, 1, 1)


def launch_of(batch=2, arch="sm_80"):
    problem = parse_problem("2x3x1", "f64", beta=0.1, ldd=4, batch=batch)
    pointers = (Param(pointer=name) for name in ("packed_a", "b", "c", "addend"))
    copy = Param(pointer="a"), Param(pointer="packed_a")
    repack = Repack("pack", ONE, (2 * batch, 1, 1), 0, copy, 16 * batch, 0)
    params = (*pointers, Param(f64=0.1), Param(s32=4))
    return Launch("gemm", arch, (batch, 1, 1), (3, 2, 1), ONE, 0, problem, params, repack=repack)


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_88", "sm_100", "sm_120"])
def test_a_batch_runs_after_its_repacking_on_any_card(arch):
    run = emulate(PTX, launch_of(arch=arch), strict=True, launches=2)
    assert run.ok and run.output.shape == (2, 2, 3) and run.written == 12


def test_hoppers_own_ptx_runs_on_no_later_card():
    with pytest.raises(InputError, match=r"sm_90a.*sm_100"):
        emulate(PTX.replace("sm_80", "sm_90a"), launch_of(arch="sm_100"))


def test_inputs_are_taken_by_name_and_the_rest_are_random():
    run = emulate(
        PTX, launch_of(1), inputs={"a": [1, 2], "b": np.array([[1.0, 2, 3]]), "addend": np.full((2, 3), 10)}
    )
    np.testing.assert_array_equal(run.output, [[2, 3, 4], [3, 5, 7]])
    run = emulate(PTX, launch_of(1), inputs=(np.zeros((2, 1)), np.zeros((1, 3))))
    assert run.ok and run.output.all()


@pytest.mark.parametrize("ctas", [None, [(1, 0, 0)]])
@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("at, batch, 3, column", "at, batch, 0, column", "product 1.*6 of 6"),
        ("ld.global.f64 h, [x]", "ld.global.f64 h, [x+8]", r"\bnan\b"),
        (
            "st.global.f64 [y], h",
            "st.global.f64 [y+8], h",
            "out-of-bounds: .*padding.* [02] of C",
        ),
        ("st.global.f64 [y], f;", "", "uninitialised"),
        ("st.global.f64 [y], f;", "trap;", "trap"),
        (
            "ld.global.f64 f, [x];\n",
            "ld.global.f64 f, [x]; st.global.f64 [x], f;\n",
            "out-of-bounds: .*packed_a",
        ),
    ],
)
def test_a_mistake_is_named(right, wrong, complaint, ctas):
    run = emulate(PTX.replace(right, wrong), launch_of(), ctas=ctas)
    assert not run.ok and re.search(complaint, str(run.faults[0]) if run.faults else run.comparison.detail)


def test_a_product_that_is_left_out_is_named():
    run = emulate(PTX, replace(launch_of(), grid=ONE))
    assert re.search(r"6 of 12 .*product 1.*\[0, 0\]", run.comparison.detail)


def test_a_repacking_too_large_to_run_whole_is_refused():
    with pytest.raises(InputError, match=r"repack.*268435456"):
        emulate(PTX, launch_of(2**25), ctas=[(0, 0, 0)])


@pytest.mark.parametrize(
    ("settings", "dtype", "options"),
    [
        ("family=mma instr=16x8x64 tile=32x32x128 warps=2x1 stages=2 swizzle=64", "s4", {"alpha": -3}),
        ("instr=64x32x32 tile=64x32x128 warps=4x1 stages=2 promote_k=128", "e4m3", {"scales": "block"}),
    ],
)
def test_the_last_tile_of_a_batch_too_large_to_store(settings, dtype, options):
    plan = plan_for(settings, "1024x1024x256", dtype, batch=5000, beta=2, bias=True, ldd=1040, **options)
    height, width, _ = plan.config.tile
    tiles = 5000 * 2**20 // (height * width)
    run = emulate(generate(plan), plan.launch(tiles), ctas=[(tiles - 1, 0, 0)], strict=True)
    assert run.ok and run.written == height * width and run.output[-1, -1].any()


@pytest.fixture
def on_files(tmp_path):
    def emulate_on(ptx, launch, ctas=None, output="d.npy", **inputs):
        (tmp_path / "kernel.ptx").write_text(ptx)
        (tmp_path / "launch.json").write_bytes(msgspec.json.encode(launch))
        for name, array in inputs.items():
            np.save(tmp_path / name, array)
        report = emulate_files(
            tmp_path / "kernel.ptx", tmp_path / "launch.json", strict=True, seed=0, ctas=ctas,
            inputs={name: tmp_path / f"{name}.npy" for name in inputs}, output=tmp_path / output,
        )  # fmt: skip
        assert report.ok
        return np.load(tmp_path / output)

    return emulate_on


def test_files_go_in_and_out(on_files):
    plan = plan_for(shape="8x8x16", bias=True)
    a = np.ones((8, 16), TYPES["bf16"].storage)
    result = on_files(generate(plan), plan.launch(), a=a, b=np.full((16, 8), 0.5), bias=np.arange(8))
    assert result.dtype == np.float32 and (result == 8 + np.arange(8)).all()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"a": np.array([None, None])}, "a.npy.*pickled"),
        ({"b": np.zeros(4)}, r"b.npy.*\(4,\).*\(1, 3\)"),
        ({"scale_a": np.zeros(1)}, "'scale_a'.*a, b, addend"),
        ({"output": "absent/d.npy"}, "d.npy.*folder"),
        ({"ctas": [(0, 0, 0)]}, "CTAs|--cta"),
    ],
)
def test_bad_files_are_refused(on_files, options, complaint):
    with pytest.raises(InputError, match=complaint):
        on_files(PTX, launch_of(1), **options)
