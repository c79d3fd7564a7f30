"""`emulate` on our own kernels, whole and mutated."""

import random
import re

import numpy as np
import pytest
from msgspec.structs import replace

from mmatune.codegen import generate
from mmatune.errors import InputError
from mmatune.isa.types import TYPES
from mmatune.launch import Launch, Param
from mmatune.problem import Problem
from mmatune.verify.emulator import emulate
from mmatune.verify.emulator.gemm.limits import MAX_PRODUCTS
from mmatune.verify.numerics import dot
from tests.kernels import SMALL, plan_for, random_inputs
from tests.verify.emulator.mutation import kernel, mutants


@pytest.mark.parametrize("name", ["two consumers", "tcgen05"])  # `make mutants` takes every one
def test_a_sample_of_mutants_is_caught_or_harmless(name):
    ptx, launch = kernel(name)
    assert emulate(ptx, launch, strict=True).ok
    for mutant in random.Random(name).sample(list(mutants(ptx, launch)), 6):
        assert bool(mutant.verdict()) != bool(mutant.excuse), (mutant.line, mutant.instruction, mutant.change)


@pytest.mark.parametrize(("tries", "timeout", "ok"), [(100, "", False), (10**6, "trap;", True)])
def test_a_wait_that_stores_while_it_tries_passes_only_if_it_traps(tries, timeout, ok):
    plan = plan_for(shape="64x32x64")
    loop = (
        r"{ .reg .b32 tries; .reg .pred more; .shared .b32 progress; mov.u32 tries, 0; retry: \g<0> @\1 bra over;"
        f"st.shared.u32 [progress], 1; add.u32 tries, tries, 1; setp.lt.u32 more, tries, {tries}; @more bra retry;"
        rf"{timeout} over: mov.pred \1, 1; }}"
    )
    ptx, waits = re.subn(r"mbarrier\.try_wait\S* (\S+),[^;]*;", loop, generate(plan))
    run = emulate(ptx, plan.launch())
    assert waits and run.ok == ok
    assert [fault.kind for fault in run.faults] == ([] if ok else ["race"])


def fp8_output(promote_k, a, b):
    settings = f"instr=64x16x32 tile=64x16x128 warps=4x1 stages=2 promote_k={promote_k}"
    plan = plan_for(settings, "64x16x512", "e4m3", out_dtype="f32")
    return emulate(generate(plan), plan.launch(), inputs=(a, b), strict=True).output


def test_the_output_is_the_numerics_models_bit_for_bit():
    a, b = random_inputs(plan_for(shape="64x16x512", dtype="e4m3").problem, 0, "uniform")
    a[3, 7] = np.nan
    x, y = a.astype(np.float64)[:, None], b.astype(np.float64).T[None]
    chain = [
        dot(x[..., ks], y[..., ks], 0.0, arch="sm_90a", family="wgmma", dtype="e4m3", acc="f32").astype(
            np.float32
        )
        for ks in (slice(None), slice(256), slice(256, None))
    ]
    never, promoted = fp8_output("never", a, b), fp8_output(256, a, b)
    np.testing.assert_array_equal(never, chain[0])
    np.testing.assert_array_equal(promoted, chain[1] + chain[2])
    assert (never[3].view(np.uint32) == 0x7FFFFFFF).all() and (never[4] != promoted[4]).any()


def test_the_last_tile_of_an_output_past_2_to_the_31():
    plan = plan_for("instr=64x256x16 tile=128x256x64 warps=8x1 stages=4", "65600x32768x64")
    tiles = 513 * 128
    run = emulate(generate(plan), plan.launch(tiles), ctas=[(0, 0, 0), (tiles - 1, 0, 0)], strict=True)
    assert run.ok and run.written == (128 + 64) * 256
    assert run.output[-1, -1] != 0


@pytest.mark.parametrize("layouts", [{}, {"a_layout": "col", "b_layout": "row"}])
@pytest.mark.sweep
def test_the_last_tile_of_inputs_past_2_to_the_32(layouts):
    plan = plan_for("instr=64x64x16 tile=64x64x64 warps=4x1 stages=2", f"{2**23 + 64}x64x256", **layouts)
    tiles = 2**17 + 1
    run = emulate(generate(plan), plan.launch(tiles), ctas=[(tiles - 1, 0, 0)], strict=True)
    assert run.ok and run.written == 64 * 64 and run.output[-1].any()


def test_an_input_offset_that_wraps_at_32_bits_fails():
    ptx = """.version 8.0 .target sm_80 .address_size 64
    .visible .entry scale(.param .u64 a, .param .u64 b, .param .u64 c) {
    .reg .b32 row; .reg .b64 x, y, z, at; .reg .f64 f, g;
    ld.param.u64 x, [a]; ld.param.u64 y, [b]; ld.param.u64 z, [c]; mov.u32 row, %ctaid.x;
    mad.wide.u32 z, row, 8, z; OFFSET; add.u64 x, x, at;
    ld.global.f64 f, [x]; ld.global.f64 g, [y]; mul.f64 f, f, g; st.global.f64 [z], f; }"""
    rows, pointers = 2**29 + 1, tuple(Param(pointer=tensor) for tensor in "abc")
    problem = Problem(rows, 1, 1, "f64", "f64", "f64", "f64", "row", "col")
    launch = Launch("scale", "sm_80", (rows, 1, 1), (1, 1, 1), (1, 1, 1), 0, problem, pointers)
    wide, wrapped = (
        emulate(ptx.replace("OFFSET", offset), launch, ctas=[(rows - 1, 0, 0)])
        for offset in ("mul.wide.u32 at, row, 8", "shl.b32 row, row, 3; cvt.u64.u32 at, row")
    )
    assert wide.ok and not wrapped.faults and not wrapped.comparison.ok


def test_a_failure_that_needs_a_used_workspace_names_its_launch():
    plan = plan_for(f"{SMALL} split_k=2", "64x32x128")
    run = emulate(generate(plan).replace("global.inc.u32", "global.add.u32"), plan.launch())
    assert not run.ok and "launch 2" in run.comparison.detail


def test_chosen_ctas_that_cannot_be_checked_are_refused():
    split = plan_for(f"{SMALL} split_k=2", "64x32x128")
    assert emulate(generate(split), split.launch(), ctas=[(0, 0, 0), (1, 0, 0)], strict=True).ok
    with pytest.raises(InputError, match="workspace"):
        emulate(generate(split), split.launch(), ctas=[(0, 0, 0)])
    persistent = plan_for(shape="16384x16384x16384")
    with pytest.raises(InputError, match=str(MAX_PRODUCTS)):
        emulate(generate(persistent), persistent.launch(), ctas=[(0, 0, 0)])


@pytest.mark.parametrize("ctas", [None, [(0, 0, 0)]])
def test_a_wrong_or_missing_result_fails(ctas):
    plan = plan_for(shape="64x32x64")
    ptx, launch = generate(plan), plan.launch()
    for broken in (ptx.replace(", 1, 1, 0, 0;", ", -1, 1, 0, 0;"), ptx.replace("bar.sync", "ret; bar.sync")):
        run = emulate(broken, launch, ctas=ctas)
        assert not run.ok and not run.faults and not run.comparison.ok


@pytest.mark.sweep
def test_a_tile_loop_that_never_ends_is_stopped():
    plan = plan_for("instr=64x256x16 tile=64x256x64 warps=4x1 stages=2", "64x256x256")
    [fault] = emulate(generate(plan).replace("%nctaid.x", "0"), plan.launch()).faults
    assert fault.kind == "endless-loop"


def test_launches_that_cannot_run_are_refused():
    plan = plan_for(shape="64x32x64")
    ptx, launch = generate(plan), plan.launch()
    for complaint, changes in {
        "'other'": {"entry": "other"},
        "sm_90a.*sm_80": {"arch": "sm_80"},
        "reqntid": {"block": (64, 1, 1)},
        r"30\d{4}.*232448": {"shared_bytes": 300_000},
        r"\(1, 1, 1\).*\(2, 1, 1\)": {"cluster": (2, 1, 1)},
        rf"\b{len(launch.params)}\b.*\b{len(launch.params) - 1}$": {"params": launch.params[1:]},
        r"\b4\b.*\b8$": {"params": (*launch.params[:-1], Param(u64=1))},
        "1000000.*16384": {"grid": (10**6, 1, 1)},
        f"{4096**3}.*{MAX_PRODUCTS}": {"problem": launch.problem.resized(4096, 4096, 4096)},
    }.items():
        with pytest.raises(InputError, match=complaint):
            emulate(ptx, replace(launch, **changes))
    with pytest.raises(InputError, match=r"A .*\(1, 1\).*\(64, 64\)"):
        emulate(ptx, launch, inputs=(np.zeros((1, 1), TYPES["bf16"].storage),) * 2)
