import importlib.util
import itertools
import pickle

import pytest

from mmatune.errors import InputError
from mmatune.runtime.values import Timing
from tests.kernels import kernel_for, plan_for


def sampled(stub):
    """The kernel of each sample, in order. A sample takes two replays."""
    return [entry["kernel"] for entry in stub.log("cuGraphLaunch")][::2]


def test_finalists_are_sampled_in_shuffled_rounds(open_card, stub, kernels):
    final = open_card(times_us={1: 30.0, 2: 10.0, 3: 20.0}).final(kernels[:3])
    assert [round(timing.time_us, 1) for timing in final.timings] == [30, 10, 20]
    assert {(timing.samples, timing.stopped_early) for timing in final.timings} == {(31, False)}
    order = sampled(stub)[: 3 * (3 + 31)]
    rounds = [tuple(order[start : start + 3]) for start in range(0, len(order), 3)]
    assert set(rounds) == set(itertools.permutations([1, 2, 3]))
    assert "normal" in final.notes["data"]
    assert "31 shuffled rounds" in final.notes["regime"]
    assert "23 copies" in final.notes["rotation"]
    assert not stub.errors()


@pytest.mark.sweep
def test_the_spread_shows_a_tie_under_noise(open_card, kernels):
    card = open_card(times_us={1: 100.0, 2: 100.2, 3: 110.0}, noise=0.02)
    first, close, far = card.final(kernels[:3]).timings
    assert 1 < first.spread_us < 5  # 1.35 standard deviations, in theory
    assert abs(close.time_us - first.time_us) < first.spread_us < far.time_us - first.time_us


@pytest.mark.sweep
def test_failing_finalists_do_not_lose_the_others(open_card, kernels):
    card = open_card(faults={1: "stomp", 2: "fault-timed", 4: "wrong-last-timed"}, times_us={3: 12.0})
    stomping, faulting, good, flaky = card.final(kernels).timings
    assert (stomping.kind, faulting.kind, flaky.kind) == ("wrong", "fault", "wrong")
    assert (good.time_us, good.samples) == (pytest.approx(12, abs=0.01), 31)


@pytest.mark.sweep
def test_a_hung_finalist_is_the_one_blamed(open_card, kernels):
    card = open_card(faults={2: "hang-timed"}, shortcut_above=0)  # with no emulation, a short limit is safe
    card.time_limit_s = 2
    good, hung = card.final(kernels[:2]).timings
    assert (type(good), hung.kind) == (Timing, "timeout")


@pytest.mark.sweep
def test_a_final_that_nobody_finishes(open_card, kernels):
    final = open_card(faults={1: "crash"}).final(kernels[:1])
    assert final.timings[0].kind == "fault"
    assert "rounds" not in final.notes["regime"]


@pytest.mark.sweep
def test_baselines_that_cannot_run_are_reasons_not_crashes(open_card, kernels):
    final = open_card().final(kernels[:1], baselines=["cublas", "cublas-fast-accum"])
    assert isinstance(final.timings[0], Timing)
    assert {failure.kind for failure in final.baselines.values()} == {"unavailable"}
    expected = "PyTorch" if importlib.util.find_spec("torch") else "pip install 'mmatune[cublas]'"
    assert expected in final.baselines["cublas"].detail
    assert "fp8" in final.baselines["cublas-fast-accum"].detail


def test_bad_requests_are_refused_before_a_worker_starts(open_card, stub, kernels):
    card = open_card()
    with pytest.raises(InputError, match="'rocblas'"):
        card.final(kernels, baselines=["rocblas"])
    with pytest.raises(InputError, match=r"\b2$"):
        card.final([kernels[0], kernel_for(plan_for())])
    with pytest.raises(InputError, match=r"\b0$"):
        card.final([])
    assert not stub.log()


# No cuBLAS runs on the stub, so a kernel of ours takes its place behind the same interface.
WITH_A_STAND_IN = """
import pickle, sys
from mmatune.runtime.baselines import choosing
from mmatune.runtime.device import probe
from mmatune.runtime.harness import Harness
from mmatune.runtime.measuring import final
from mmatune.runtime.runnable import LoadedKernel

ours, *theirs = pickle.load(open(sys.argv[1], "rb"))

class StandIn(LoadedKernel):
    notes = {"cublas": "a stand-in"}

    def __init__(self, problem, slots, stream, ordinal, *, fast_accum):
        assert stream == int(harness.stream.handle) > 0
        super().__init__(theirs[fast_accum], harness.stream)

choosing.Cublas, choosing.refusal_on = StandIn, lambda *_: None
harness = Harness(probe(), 0, lambda status: None)
answer = final(harness, ours.launch.problem, {0: ours}, ("cublas", "cublas-fast-accum"))
pickle.dump(answer, open(sys.argv[1], "wb"))
"""


def test_a_baseline_is_checked_and_timed_as_our_kernels_are(stub, kernels, tmp_path):
    stub.configure(times_us={1: 10.0, 2: 15.0}, faults={3: "wrong-last"})
    exchange = tmp_path / "exchange"
    exchange.write_bytes(pickle.dumps(kernels))
    done = stub.python(WITH_A_STAND_IN, exchange)
    assert done.returncode == 0, done.stderr
    results, notes = pickle.loads(exchange.read_bytes())
    assert results["cublas"].time_us - results[0].time_us == pytest.approx(5, abs=0.01)
    assert results["cublas-fast-accum"].kind == "wrong"
    assert notes["cublas"] == "a stand-in"
    assert len({(entry["launches"], entry["bytes"]) for entry in stub.log("cuGraphLaunch")}) == 1
