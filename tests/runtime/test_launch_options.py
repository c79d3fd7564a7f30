"""Workspaces, programmatic launches, clusters and residency."""

import re

import numpy as np
import pytest

from mmatune.runtime.values import Timing
from tests.kernels import random_inputs, run_product
from tests.runtime.split_k import RESET, TRUST_A_FULL_COUNTER, WAIT_FOR_THE_LAST_LAUNCH, split_k


@pytest.fixture
def card(open_card):
    return open_card(l2_bytes=64)  # two copies of the tiny problem


def test_a_kernel_that_resets_its_workspace_passes_everywhere(card, stub):
    kernel = split_k()
    a, b = random_inputs(kernel.launch.problem, 0, "integers")
    assert np.array_equal(run_product(card, kernel, a, b), a.astype(np.float64) @ b.astype(np.float64))
    assert isinstance(card.measure(kernel), Timing)
    held = stub.held()  # the problem's data
    assert [type(timing) for timing in card.final([kernel, kernel]).timings] == [Timing, Timing]
    workspaces = [entry for entry in stub.log("cuMemAlloc") if entry["bytes"] == 288 + 2 * 4096]
    assert len(workspaces) == 4
    assert stub.held() == held
    assert not stub.errors()


@pytest.mark.sweep
def test_a_counter_that_is_not_reset_passes_once_and_fails_in_its_second_launch(card):
    kernel = split_k(end="")
    assert isinstance(run_product(card, kernel, *random_inputs(kernel.launch.problem, 0)), np.ndarray)
    failure = card.measure(kernel)
    assert failure.kind == "wrong"
    assert "same workspace" in failure.detail and "C[0, 0] was never" in failure.detail


def test_stale_sums_are_found_although_they_are_right_for_the_timed_inputs(card):
    stale, good = split_k(start=TRUST_A_FULL_COUNTER, end=""), split_k()
    assert "same workspace" in card.measure(stale).detail
    first, second = card.final([stale, good]).timings
    assert "same workspace" in first.detail
    assert isinstance(second, Timing)


@pytest.mark.sweep
@pytest.mark.parametrize(("offset", "side"), [(288, "after"), (-32, "before")])
def test_a_write_outside_the_workspace_is_found(card, offset, side):
    kernel = split_k(end=f"{RESET} st.global.u32 [%counter+{offset}], 0;")
    for failure in card.measure(kernel), run_product(card, kernel, *random_inputs(kernel.launch.problem, 0)):
        assert failure.kind == "wrong" and f"32 bytes {side} the workspace" in failure.detail


@pytest.mark.sweep
def test_a_workspace_too_big_for_the_card_costs_one_kernel(card):
    failure = card.measure(split_k(workspace_bytes=2**40))
    assert "OUT_OF_MEMORY" in failure.detail
    assert "1,099,511,627,776" in failure.detail
    assert isinstance(card.measure(split_k()), Timing)


@pytest.mark.sweep
@pytest.mark.parametrize("cluster", [1, 8])
@pytest.mark.parametrize("programmatic", [False, True])
def test_launch_attributes_reach_plain_and_captured_launches(card, stub, cluster, programmatic):
    kernel = split_k(start=WAIT_FOR_THE_LAST_LAUNCH, cluster=(cluster, 1, 1), programmatic=programmatic)
    assert isinstance(card.measure(kernel), Timing)
    seen = {
        (e["captured"], e["programmatic"], (e["cluster"] or [1])[0]) for e in stub.log("cuLaunchKernelEx")
    }
    assert seen == {(False, programmatic, cluster), (True, programmatic, cluster)}


@pytest.mark.sweep
def test_the_carve_out_leaves_room_for_two_ctas_and_the_notes_say_how_many_fit(card):
    kernels = [split_k(shared_bytes=110 * 1024), split_k(shared_bytes=200 * 1024, cluster=(8, 1, 1))]
    assert re.findall(r"\d+", card.final(kernels).notes["residency"]) == ["8", "264", "8", "128"]
