"""`Card.measure` and `Card.run`, through the real bindings and the stub driver."""

import dataclasses
import re

import msgspec
import numpy as np
import pytest

from mmatune.arithmetic import ceil_div
from mmatune.errors import InputError
from mmatune.launch import Kernel, parse_launch
from mmatune.runtime.footprint import NoRoomError
from mmatune.runtime.values import Timing
from mmatune.toolchain.ptxas import assemble
from tests.kernels import kernel_for, plan_for, random_inputs, run_product
from tests.runtime.broken import HANG, IDLE, STRAY_STORE, with_body
from tests.runtime.sweeps import first_is_quick
from tests.shared_data import SHARED, needs_shared


def relaunched(kernel, **changes):
    return dataclasses.replace(kernel, launch=msgspec.structs.replace(kernel.launch, **changes))


def workers(stub):
    return len(stub.log("cuStreamCreate"))


def test_a_time_is_the_devices_and_leaves_out_the_hosts_launch(open_card, stub, kernels):
    card = open_card(times_us={1: 40.0, 2: 41.0})
    first, second = card.measure(kernels[0]), card.measure(kernels[1], best_us=40.0)
    assert first.time_us == pytest.approx(40, abs=0.01)
    assert second.time_us == pytest.approx(41, abs=0.01)
    assert first.launches == second.launches >= 100
    assert first.samples >= 5
    assert not second.stopped_early
    assert not stub.errors()
    assert workers(stub) == 1
    # Nothing piles up over a long search.
    assert len(stub.log("cuModuleUnload")) == len(stub.log("cuGraphExecDestroy")) == 2


@pytest.mark.sweep
def test_a_far_slower_kernel_is_stopped_early(open_card, stub, kernels):
    timing = open_card(times_us={1: 20.0}).measure(kernels[0], best_us=10.0)
    assert (timing.stopped_early, timing.samples) == (True, 3)
    assert len(stub.log("cuGraphLaunch")) == 4


def test_wrong_kernels_fail_even_after_a_right_one_and_spoil_nothing(open_card, stub, kernels):
    card = open_card(faults={2: "no-write", 3: "wrong-last", 4: "stomp"})
    good, empty, off, stomping = map(card.measure, kernels)
    assert isinstance(good, Timing)
    assert (empty.kind, off.kind, stomping.kind) == ("wrong", "wrong", "wrong")
    assert re.search(r"C\[0, 0\].*never.*960 of 960", empty.detail)
    assert "[39, 23]" in off.detail
    assert card.measure(kernels[0]).time_us == pytest.approx(good.time_us, rel=1e-3)
    assert workers(stub) == 1
    assert {entry["kernel"] for entry in stub.log("cuGraphLaunch")} == {1}


def test_writes_outside_the_output_and_errors_in_later_launches(open_card, kernels):
    card = open_card(faults={1: "overrun", 2: "underrun", 3: "no-write-timed", 4: "wrong-last-timed"})
    over, under, idle, flaky = map(card.measure, kernels)
    assert {each.kind for each in (over, under, idle, flaky)} == {"wrong"}
    assert ("4 bytes after" in over.detail, "4 bytes before" in under.detail) == (True, True)
    assert re.search(r"repeated.*C\[0, 0\].*960 of 960", idle.detail)
    assert re.search(r"repeated.* 1 of 960", flaky.detail)


@pytest.mark.parametrize(
    ("fault", "detail"),
    first_is_quick(
        [
            ("fault", "CUDA_ERROR_ILLEGAL_ADDRESS.*checked"),
            ("fault-timed", "CUDA_ERROR_ILLEGAL_ADDRESS.*timed"),
            ("crash-timed", "Killed"),
        ]
    ),
)
def test_a_sticky_error_costs_one_call(open_card, stub, kernels, fault, detail):
    before, struck, after = map(open_card(faults={2: fault}).measure, kernels[:3])
    assert struck.kind == "fault" and re.search(detail, struck.detail)
    assert isinstance(before, Timing)
    assert isinstance(after, Timing)
    assert workers(stub) == 2


@pytest.mark.parametrize(("fault", "when"), first_is_quick([("hang", "checked"), ("hang-timed", "timed")]))
def test_a_hang_costs_one_call(open_card, kernels, fault, when):
    card = open_card(faults={1: fault}, shortcut_above=0)  # with no emulation, a short limit is safe
    card.time_limit_s = limit = 2 if when == "timed" else 0.01  # far less than the worker takes to start
    hung = card.measure(kernels[0])
    assert hung.kind == "timeout" and re.search(f" {limit} s .*{when}", hung.detail)
    card.time_limit_s = 120
    assert isinstance(card.measure(kernels[1]), Timing)


@pytest.mark.sweep
def test_a_refused_launch_is_a_fault_that_keeps_the_worker(open_card, stub, kernels):
    card = open_card(faults={2: "no-load"})
    good = kernels[0]
    refused = {
        "INVALID_VALUE from cuFuncSetAttribute": relaunched(good, shared_bytes=232_449),
        "INVALID_VALUE from cuLaunchKernelEx": relaunched(good, block=(2048, 1, 1)),
        "NOT_FOUND from cuModuleGetFunction": relaunched(good, entry="absent"),
        "INVALID_CLUSTER_SIZE from cuLaunchKernelEx": relaunched(good, cluster=(2, 1, 1), grid=(3, 1, 1)),
        "INVALID_IMAGE from cuModuleLoadData": kernels[1],
    }
    for detail, kernel in refused.items():
        failure = card.measure(kernel)
        assert (failure.kind, detail in failure.detail) == ("fault", True), failure
    assert isinstance(card.measure(good), Timing)
    assert workers(stub) == 1


@pytest.mark.sweep
def test_clusters_and_large_shared_memory_reach_the_driver(open_card, stub, kernels):
    card = open_card()
    inputs = random_inputs(kernels[0].launch.problem, 0)
    plain = run_product(card, kernels[0], *inputs)
    paired = run_product(
        card, relaunched(kernels[0], cluster=(2, 1, 1), grid=(2, 1, 1), shared_bytes=200_000), *inputs
    )
    assert plain.tobytes() == paired.tobytes()
    assert [entry["cluster"] for entry in stub.log("cuLaunchKernelEx")] == [None, [2, 1, 1]]


@pytest.mark.sweep
def test_kernels_that_really_misbehave(open_card, stub, kernels):
    card = open_card()
    assert card.measure(with_body(kernels[0], IDLE)).kind == "wrong"
    assert card.measure(with_body(kernels[0], STRAY_STORE)).kind == "fault"
    assert "0x100" in stub.errors()[0]["why"]
    run_product(
        card, with_body(kernels[0], IDLE), *random_inputs(kernels[0].launch.problem, 1)
    )  # loads the emulator
    card.time_limit_s = 6
    assert card.measure(with_body(kernels[0], HANG)).kind == "timeout"
    assert "deadlock" in stub.log("hang")[0]["why"]


@pytest.mark.parametrize("l2_bytes", first_is_quick([2**15, 2**20]), ids=["rotated", "flushed"])
def test_data_that_fits_in_l2_is_still_read_from_dram(open_card, stub, kernels, l2_bytes):
    kernel = kernel_for(plan_for(shape="8x24x80")) if l2_bytes == 2**20 else kernels[0]
    card = open_card(l2_bytes=l2_bytes, memory_clock_khz=100, times_us={1: 1.0})
    nbytes = kernel.launch.problem.total_bytes
    timing = card.measure(kernel)
    assert timing.time_us >= 1e6 * nbytes / card.device.dram_bytes_per_s > 10
    slots = min(1 + ceil_div(2 * l2_bytes, nbytes), 256)
    assert len({entry["address"] for entry in stub.log("cuTensorMapEncodeTiled")}) == 3 * slots
    assert any(entry["bytes"] == 2 * l2_bytes for entry in stub.log("cuMemAlloc")) == (slots == 256)


@pytest.mark.sweep
def test_every_copy_holds_the_same_realistic_data(open_card, stub, kernels):
    open_card().measure(kernels[0])
    emulated, _ = stub.log("emulate")  # and the probe; other bytes in any copy would be emulated again
    assert sorted(emulated["distinct_bytes"])[1] > 200


@pytest.mark.sweep
def test_one_worker_serves_problems_in_turn_and_frees_the_last(open_card, stub, kernels):
    card = open_card(relaunch=True)
    other = kernel_for(plan_for("instr=64x32x32 tile=64x32x128 warps=4x1 stages=2", "1x32x48", "e4m3"))
    assert isinstance(card.measure(kernels[0]), Timing)
    allocated = len(stub.log("cuMemAlloc"))
    assert isinstance(card.measure(kernels[1]), Timing)
    assert len(stub.log("cuMemAlloc")) == allocated
    assert isinstance(card.measure(other), Timing)
    assert len(stub.log("cuMemFree")) == allocated - 1  # the utilities keep their tally
    assert workers(stub) == 1


@pytest.mark.sweep
def test_a_problem_too_big_is_refused_with_the_bytes_it_needs(open_card, stub, kernels):
    huge = relaunched(kernels[0], problem=kernels[0].launch.problem.resized(2**18, 2**18, 64))
    card = open_card()
    with pytest.raises(NoRoomError, match=r"137,507,110,912 bytes"):
        card.measure(huge)
    assert sum(entry["bytes"] for entry in stub.log("cuMemAlloc")) < 1024
    assert isinstance(card.measure(kernels[0]), Timing)


@pytest.mark.sweep
def test_a_tight_card_rotates_fewer_copies_and_flushes(open_card, stub, kernels):
    assert open_card(memory_bytes=450_000).measure(kernels[0]).launches == 4
    assert 2 * 2**17 in [entry["bytes"] for entry in stub.log("cuMemAlloc")]
    assert not stub.errors()


@pytest.mark.sweep
@pytest.mark.parametrize("layouts", [("row", "col"), ("col", "row")])
def test_run_returns_the_product_of_the_given_inputs(open_card, layouts):
    plan = plan_for(
        "instr=64x64x16 tile=64x64x64 warps=4x1 stages=2",
        "40x24x80",
        "f16",
        out_dtype="f32",
        a_layout=layouts[0],
        b_layout=layouts[1],
    )
    a, b = random_inputs(plan.problem, 1, "integers")
    c = run_product(open_card(), kernel_for(plan), np.ascontiguousarray(a), np.asfortranarray(b))
    assert c.dtype == np.float32
    assert np.array_equal(c, a.astype(np.float64) @ b.astype(np.float64))


def test_run_checks_its_inputs_the_poison_and_the_guards(open_card, kernels):
    card = open_card(faults={1: "no-write", 2: "overrun"})
    a, b = random_inputs(kernels[0].launch.problem, 0)
    with pytest.raises(InputError, match=r"B is bfloat16 \(1, 24, 80\)"):
        run_product(card, kernels[0], a, b.T)
    with pytest.raises(InputError, match="A is float32"):
        run_product(card, kernels[0], a.astype(np.float32), b)
    assert "never written" in run_product(card, kernels[0], a, b).detail
    assert " after " in run_product(card, kernels[1], a, b).detail


@pytest.mark.sweep
@needs_shared
def test_another_compilers_kernel_with_plain_pointers(open_card):
    stem = SHARED / "foreign-ptx" / "kernels" / "sm90_f16_sw128"
    ptx, launch = stem.with_suffix(".ptx").read_text(), parse_launch(stem.with_suffix(".json").read_text())
    timing = open_card().measure(Kernel(ptx, assemble(ptx, launch.arch).cubin, launch))
    assert isinstance(timing, Timing), timing
