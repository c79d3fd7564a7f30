"""Calls under the capture of a CUDA graph."""

import gc

import pytest

import mmatune
from mmatune.runtime import driver
from tests.serve.bundles import MMA, WGMMA
from tests.serve.calls import Case, capture, named, watching
from tests.serve.producer import call, new_stream


@pytest.mark.parametrize("settings", [(WGMMA, "24x16x40"), (f"{MMA} split_k=2", "9x8x67")])
def test_the_very_first_call_can_be_captured_and_replayed_on_new_data(load, settings):
    case, other, stream = Case(kernel := load(*settings)), Case(kernel, 1), new_stream()
    case.a.pending = new_stream()  # a wait for it would end the capture
    with watching() as entries:
        graph = capture(stream, lambda: case.run(stream=stream))
    assert not [entry for entry in entries if "error" in entry]
    assert all(entry["captured"] for entry in named(entries, "cuLaunchKernelEx"))
    assert case.is_untouched()
    other.check(other.run(stream=stream), stream)  # the graph does not follow later arguments
    del kernel, case.kernel, other
    gc.collect()
    for seed in (0, 1):
        case.refill(seed)
        call("cuGraphLaunch", graph, elsewhere := new_stream())
        case.check(stream=elsewhere)


def test_each_graph_has_its_own_scratch_memory(split):
    case, stream = Case(split), new_stream()
    case.run(stream=stream)
    with watching() as entries:
        for _ in range(2):
            capture(stream, lambda: [case.run(stream=stream) for _ in range(3)])
        case.run(stream=stream)
    assert len(named(entries, "cuMemAlloc")) == 2


def test_the_stub_would_notice_an_allocation_under_capture(split):
    case, stream = Case(split), new_stream()

    def work():
        case.run(stream=stream)  # which must put the thread's mode back
        with pytest.raises(driver.CudaError, match="CAPTURE_UNSUPPORTED"):
            driver.allocate(16)
        with pytest.raises(mmatune.InputError, match=r"stream.*capture.*failed"):
            case.run(stream=stream)

    with pytest.raises(AssertionError, match="CAPTURE_INVALIDATED"):
        capture(stream, work)
