"""Programmatic dependent launch is used on both sides of a comparison, or on neither."""

import json
import re

import pytest

from mmatune.tuning.finals import baselines_of
from tests.cli import TINY, spawn, words
from tests.runtime.split_k import WAIT_FOR_THE_LAST_LAUNCH, split_k

pytestmark = pytest.mark.heavy


@pytest.fixture(autouse=True)
def lt():
    pytest.importorskip("nvmath.bindings.cublasLt")


@pytest.mark.parametrize(
    ("library", "ours", "theirs_us", "against_us", "ratio"),
    [
        ("between calls", True, 10, None, 10 / 8),
        ("none", True, 12, 10, 12 / 10),
        ("within a call", True, 11, 10, 11 / 10),
        ("between calls", False, 10, None, 1),
        ("none", False, 12, None, 12 / 10),
    ],
)
def test_a_baseline_is_set_against_our_time_of_its_own_kind(
    open_card, library, ours, theirs_us, against_us, ratio
):
    card = open_card(l2_bytes=64, times_us={1: 10.0}, algorithms=(12.0,), overlap_us=2.0, library_pdl=library)
    kernel = split_k(start=WAIT_FOR_THE_LAST_LAUNCH, programmatic=ours)
    assert card.overlaps(kernel.launch.problem, ["cublas", "cublaslt"]) == (library == "between calls")
    final = card.final([kernel], baselines=["cublaslt"])
    (baseline,) = baselines_of(final, final.timings[0])
    assert (final.timings[0].overlapped, baseline.pdl) == (ours, library == "between calls")
    expected = pytest.approx((theirs_us, against_us or 0, ratio), rel=0.01)
    assert (baseline.time_us, baseline.against_us or 0, baseline.ratio) == expected


@pytest.mark.parametrize(
    ("library", "flags", "pdl", "said"),
    [
        ("between calls", [], True, "both with "),
        ("none", [], False, r"µs[^.]* \d+\.\d\dx "),
        ("none", ["--pdl"], True, "both without "),
        ("between calls", ["--no-pdl"], False, "programmatic[^.]* winner [^.]*not"),
    ],
)
def test_a_search_follows_cublas_unless_it_is_told(stub, tmp_path, library, flags, pdl, said):
    stub.configure(library_pdl=library, l2_bytes=64)
    db = ["--db", tmp_path / "trials.db"]
    # PyTorch has no beta, so the peer is cuBLASLt.
    done = spawn(stub.env, "search", "64x32x128", "--beta", 1, *TINY, "--trials", 1, *db, *flags)
    assert re.search(said, words(done))
    spawn(stub.env, "export", *db, "--out", tmp_path / "gemm")
    (result,) = json.loads((tmp_path / "gemm/best.json").read_text())["results"]
    assert (result["pdl"], result["baselines"][0]["pdl"]) == (pdl, library == "between calls")
    assert json.loads((tmp_path / "gemm/launch.json").read_text()).get("programmatic", False) == pdl
