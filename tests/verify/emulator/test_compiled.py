"""Kernels that other compilers made: Triton's from ../shared, and ours in CUDA C++."""

import re
import shutil
import subprocess
import sys
from functools import cache
from itertools import islice
from pathlib import Path

import pytest
from cuda.pathfinder import find_nvidia_binary_utility
from msgspec.structs import replace

from mmatune.launch import Launch, Param, TensorMap, parse_launch
from mmatune.problem import parse_problem
from mmatune.verify.emulator import Schedule, emulate
from tests.shared_data import SHARED, needs_shared
from tests.verify.sweeps import swept

TRITON = sorted((SHARED / "foreign-ptx" / "kernels").glob("*.ptx"))
TOUCH_REGISTERS = {"sm90_e5m2_imprecise", "sm90_f16_acc16_sw64", "sm90_f16_a_regs"}
POINTERS = tuple(Param(pointer=tensor) for tensor in "abc")


def triton(name):
    path = SHARED / "foreign-ptx" / "kernels" / name
    return path.with_suffix(".ptx").read_text(), parse_launch(path.with_suffix(".json").read_text())


@needs_shared
@pytest.mark.parametrize(
    "name", swept([path.stem for path in TRITON], "sm80_f16", "sm90_f16_a_regs", "sm90_tma_f16")
)
def test_triton_kernels_pass_with_only_their_known_liberties(name):
    run = emulate(*triton(name))
    assert run.ok, (run.faults, run.comparison)
    expected = {"wgmma-registers"} if name in TOUCH_REGISTERS else set()
    if name.startswith("sm90") and "tma" not in name:
        expected.add("cp-async-proxy-fence")
    assert {warning.kind for warning in run.warnings} == expected


@needs_shared
@pytest.mark.sweep
def test_older_ptx_takes_the_arithmetic_of_the_launchs_card():
    ptx, launch = triton("sm89_e4m3")
    ada, hopper = emulate(ptx, launch), emulate(ptx, replace(launch, arch="sm_90"))
    assert ada.ok and hopper.ok and hopper.comparison.rel_error < ada.comparison.rel_error / 10


@needs_shared
def test_strict_makes_the_liberties_faults():
    run = emulate(*triton("sm90_f16_a_regs"), strict=True)
    assert not run.ok and run.comparison.ok and not run.warnings
    assert {fault.kind for fault in run.faults} == {"wgmma-registers", "cp-async-proxy-fence"}


@needs_shared
@pytest.mark.parametrize(
    ("name", "removed", "kind"),
    [
        ("sm80_f16", "cp.async.wait_group", "race"),
        ("sm80_f16", "bar.sync", "race"),
        ("sm90_f16_sw128", "wgmma.wait_group.sync.aligned 1", "race"),
        ("sm90_f16_sw128", "wgmma.fence", "wgmma-fence"),
        ("sm90_tma_mn_store_ragged", "fence.proxy", "proxy-fence"),
        ("sm90_tma_mn_store_ragged", "cp.async.bulk.wait_group", "early-exit"),
    ],
)
@pytest.mark.sweep
def test_triton_kernels_fail_without_their_synchronisation(name, removed, kind):
    ptx, launch = triton(name)
    assert [fault.kind for fault in emulate(without(ptx, removed), launch).faults] == [kind]


@needs_shared
@pytest.mark.parametrize(("name", "waits"), [("sm90_tma_f16", 1), ("sm90_tma_mn_store_ragged", 2)])
def test_triton_kernels_fail_without_the_branch_after_any_wait(name, waits):
    ptx, launch = triton(name)
    broken = without_each_retry(ptx, "try_wait")
    assert len(broken) == waits
    for text in broken:
        assert [fault.kind for fault in emulate(text, launch).faults] == ["race"]


def without_each_retry(ptx, test):
    """For each such instruction, the text without the first branch back that follows it."""
    texts = []
    for found in re.finditer(re.escape(test), ptx):
        branches = re.compile(r"(@\S+\s+)?bra(?:\.uni)?\s+(\S+);").finditer(ptx, found.end())
        near = ptx[found.start() - 300 : found.start()]
        if back := next((b for b in islice(branches, 2) if f"{b[2]}:" in near), None):
            texts.append(ptx[: back.start()] + ptx[back.end() :])
    return texts


def without(ptx, start):
    shorter, count = re.subn(rf"{re.escape(start)}[^;]*;", "", ptx)
    assert count
    return shorter


@cache
def nvcc(source, *flags):
    compiler = find_nvidia_binary_utility("nvcc")
    if not compiler or not shutil.which("g++"):
        pytest.skip("needs nvcc and g++")
    path = Path(__file__).with_name("cuda") / source
    command = [compiler, "-ptx", "-std=c++17", *flags, str(path), "-o", "-"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:3000]
    return done.stdout


def include(wheel, folder):
    found = next((Path(root, folder) for root in sys.path if Path(root, folder).is_dir()), None)
    return f"-I{found}" if found else pytest.skip(f"needs the headers of the {wheel} wheel")


def cccl():
    folder = include("nvidia-cuda-cccl", "nvidia/cu13/include/cccl")
    return folder, folder.removesuffix("/cccl")


def launch_of(entry, problem, grid, *, block=128, cluster=(1, 1, 1), shared=0, tensors=POINTERS):
    params = (*tensors, Param(u32=problem.n), Param(u32=problem.k))
    return Launch(entry, "sm_90a", grid, (block, 1, 1), cluster, shared, problem, params)


@pytest.mark.heavy
@pytest.mark.parametrize("flags", [("-arch=sm_80", "-O3"), ("-arch=sm_90a", "-O3", "-lineinfo")])
@pytest.mark.parametrize(
    "entry",
    [
        *("f16_f32_16x16", "f16_f16_32x8", "f16_f32_8x32", "bf16_f32_8x32"),
        *("s8_s32_32x8", "tf32_f32_16x16", "f64_f64_8x8"),
    ],
)
def test_the_wmma_api(entry, flags):
    dtype, acc, m, n = re.split("[_x]", entry)
    problem = parse_problem("64x64x32", dtype, acc=acc, out_dtype=acc)
    run = emulate(
        nvcc("wmma.cu", *flags, *cccl()),
        launch_of(entry, problem, (32 // int(m), 32 // int(n), 1)),
        strict=True,
    )
    assert run.ok, (run.faults, run.comparison)


def split_k(entry, removed=None, flag="-O3", strict=True):
    ptx, cluster = nvcc("split_k.cu", "-arch=sm_90a", flag), (1, 1, 4 if entry == "in_cluster" else 1)
    launch = launch_of(entry, parse_problem("8x16x29", "f32"), (1, 1, 4), cluster=cluster)
    return emulate(without(ptx, removed) if removed else ptx, launch, strict=strict)


BUILDS = ["-O3", "-G"]


@pytest.mark.parametrize("flag", BUILDS)
@pytest.mark.parametrize(
    "entry",
    ["in_turn", "patient", "busy_and_patient", "by_vote", "last_one_out", "in_cluster"],
)
@pytest.mark.sweep
def test_ctas_that_work_together(entry, flag):
    run = split_k(entry, flag=flag)
    assert run.ok, (run.faults, run.comparison)


@pytest.mark.parametrize(
    ("entry", "removed"),
    [("in_turn", "membar"), ("last_one_out", "membar"), ("in_cluster", "barrier.cluster")],
)
@pytest.mark.sweep
def test_ctas_that_work_together_need_their_fences(entry, removed):
    assert [fault.kind for fault in split_k(entry, removed).faults] == ["race"]


@pytest.mark.sweep
@pytest.mark.parametrize("flag", BUILDS)
def test_a_cta_that_works_while_it_waits_may_not_give_up(flag):
    assert [fault.kind for fault in split_k("busy_and_impatient", flag=flag, strict=False).faults] == ["race"]


@pytest.mark.parametrize("flag", BUILDS)
@pytest.mark.sweep
def test_ctas_that_trust_their_timing_fail(flag):
    impatient, presuming = (
        split_k(name, flag=flag, strict=False) for name in ("impatient", "highest_is_last")
    )
    assert [fault.kind for fault in impatient.faults] == ["race"]
    [fault] = presuming.faults
    assert fault.kind == "race" and fault.message.startswith(Schedule.REVERSE.value)
    [hasty] = without_each_retry(nvcc("split_k.cu", "-arch=sm_90a", "-O3"), "atom.global.add.u32")
    assert not emulate(hasty, launch_of("in_turn", parse_problem("8x16x29", "f32"), (1, 1, 4))).ok


@pytest.mark.heavy
def test_the_barrier_of_libcudacxx():
    launch = launch_of("staged", parse_problem("8x16x29", "f32"), (1, 1, 1), block=256)
    ptx = nvcc("barrier.cu", "-arch=sm_90a", "-O3", *cccl())
    run = emulate(ptx, launch, strict=True)
    assert run.ok, (run.faults, run.comparison)
    hasty = emulate(nvcc("barrier.cu", "-arch=sm_90a", "-O3", "-DGIVE_UP", *cccl()), launch)
    assert [fault.kind for fault in hasty.faults] == ["race"]


def cute_ptx():
    headers = include("nvidia-cutlass", "cutlass_library/source/include"), *cccl()
    return nvcc("cute.cu", "-arch=sm_90a", "-O3", "--expt-relaxed-constexpr", *headers)


CUTE_PROBLEM = parse_problem("128x128x320", "f16", out_dtype="f32")


@pytest.mark.heavy
def test_cute_with_cp_async_and_mma():
    launch = launch_of("ampere", CUTE_PROBLEM, (2, 2, 1), shared=33792)
    run = emulate(cute_ptx(), launch, strict=True, count_bank_conflicts=True)
    assert run.ok and not run.bank_conflicts, (run.faults, run.comparison)


@pytest.mark.heavy
def test_cute_with_multicast_and_wgmma():
    maps = [
        Param(tensor_map=TensorMap(t, (320, 128), (640,), (64, rows), 128))
        for t, rows in (("a", 64), ("b", 32))
    ]
    launch = launch_of(
        "hopper",
        CUTE_PROBLEM,
        (2, 2, 1),
        block=256,
        cluster=(2, 1, 1),
        shared=33792,
        tensors=(*maps, POINTERS[2]),
    )
    run = emulate(cute_ptx(), launch)
    assert run.ok, (run.faults, run.comparison)
    # The pipeline's leader is thread 0, and it expects its bytes only if it is the elected lane as well.
    assert [warning.kind for warning in run.warnings] == ["elected-lane"]
    broken = without_each_retry(cute_ptx(), "try_wait")
    caught = [not emulate(text, launch, launches=1).ok for text in broken]
    # Some of the unrolled waits are never reached, or are the first on a stage. The rest are needed.
    waits = re.finditer(r"mbarrier\.try_wait\S* (\S+),[^;]*;(?=\s*@)", ptx := cute_ptx())
    deleted = [f"{ptx[: wait.start()]}mov.pred {wait[1]}, 1;{ptx[wait.end() :]}" for wait in waits]
    assert caught == [not emulate(text, launch, launches=1).ok for text in deleted] and sum(caught) > 4
    assert emulate(without(cute_ptx(), "fence.mbarrier_init"), launch).faults[0].kind == "race"
