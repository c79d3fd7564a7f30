"""The suite, its scoring and its report. Times here are made up or come from the stub driver."""

import csv
import io
import json
import re
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from rich.console import Console

from mmatune.bench import scorecard
from mmatune.bench.published import deepgemm_times_us
from mmatune.bench.suite import Case, grouped, quantised, quick_suite, variety, within_reach
from mmatune.isa.gpus import GPUS
from mmatune.problem import Problem, parse_problem
from mmatune.records import Baseline, Counts, Invariance, Result, SummationOrder, Target
from mmatune.report.bench import print_bench, print_suite
from mmatune.runtime.baselines.peers import peers, refusal, refusal_on
from tests.cli import mmatune, spawn, words
from tests.stub_driver import ROOT


def listed(*options):
    rows = json.loads(mmatune("bench", "--list", "--json", *options).stdout)
    return [(f"{row['m']}x{row['n']}x{row['k']}", row["a"]) for row in rows]


def test_the_suite_can_be_listed_without_a_card():
    whole, quick = listed()[:148], listed("--quick")
    assert (len(set(whole)), len(quick)) == (148, 12)
    assert quick == [(problem.shape, problem.a) for problem in quick_suite()]
    assert {*quick, ("1x6144x4096", "e4m3"), ("4096x57344x8192", "bf16")} < set(whole)
    assert {(f"{m}x28672x4096", "bf16") for m in (192, 256, 512)} < set(whole)
    assert any(shape.startswith("256x6144") for shape, _ in quick)
    assert listed("--dtype", "fp8") == [case for case in whole if case[1] == "e4m3"]
    assert "16x8192x28672 bf16 e4m3 70B model, down" in words(mmatune("bench", "--list"))
    assert list(Path().iterdir()) == []


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["64x64x64", "--quick"], "--quick"),
        (["--list", "--dtype", "f17"], "type 'f17'"),
        (["--a-layout", "diagonal"], "layout 'diagonal'"),
        (["64x64x64", "1000000x1000000x64"], "1000000x1000000x64"),
        (["--time", 0], "--time is 0"),
    ],
)
def test_bad_input(stub_env, arguments, reason):
    assert reason in spawn(stub_env, "bench", *arguments, status=2).stderr


def test_the_roofline_is_the_slower_of_arithmetic_and_memory():
    def roofline(*problem):
        return scorecard.roofline_us(parse_problem(*problem), GPUS["h100"])

    assert roofline("4096x4096x4096", "bf16") == pytest.approx(138.9, abs=0.1)  # at 989 TFLOP/s
    assert roofline("4096x4096x4096", "e4m3") == pytest.approx(69.5, abs=0.1)
    assert roofline("1x4096x4096", "bf16") == pytest.approx(10.02, abs=0.01)  # at 3.35 TB/s
    assert roofline("4096x4096x4096", "f64") == pytest.approx(2051, rel=0.01)  # at 67 TFLOP/s


def benched(shape, dtype="bf16", search_s=25.0, reused=0, options=None, **ratios):
    fields = dict.fromkeys(Result.__struct_fields__) | {
        "problem": parse_problem(shape, dtype, **options or {}),
        "target": Target("h100", "sm_90a", "13.0", "a made-up card", "580"),
        "time_us": 12345.6,
        "notes": {},
        "trials": Counts(5, reused, 0, 0),
        "baselines": [
            Baseline(name.replace("_", "-"), ratio=ratio, detail=None if ratio else "it is missing")
            for name, ratio in ratios.items()
        ],
    }
    return scorecard.BenchResult(**fields, search_s=search_s, roofline_us=10000.0)


@pytest.mark.parametrize(
    ("second", "shapes", "verdicts"),
    [
        ({"cublas": 0.98, "cublaslt": 0.95}, 2, [True, True, True, True]),
        ({"cublas": 0.96, "cublaslt": 0.90, "search_s": 31}, 2, [False, False, False, False]),
        ({"cublas": 0.98, "cublaslt": None, "reused": 1}, 2, [True, None, True, None]),
        ({"cublas": 2.0, "cublaslt": 2.0}, 3, [None, None, None, None]),
        ({"cublas": 0.5, "cublaslt": 2.0}, 3, [None, None, False, None]),
    ],
)
def test_a_goal_is_met_only_on_every_shape(second, shapes, verdicts):
    card = scorecard.score(shapes, [benched("8x8x8", cublas=1.25, cublaslt=1.1), benched("16x8x8", **second)])
    assert [goal.met for goal in card.goals] == verdicts


def test_no_goal_waits_for_a_shape_that_the_peer_cannot_do():
    results = [
        benched("8x8x8", cublas=1.25, cublaslt=1.1),
        benched("8x8x8", "s4", cublas=None, cublaslt=None),
    ]
    assert [goal.met for goal in scorecard.score(2, results).goals] == [True] * 4
    assert [goal.met for goal in scorecard.score(1, results[1:]).goals] == [None, None, None, True]


@pytest.mark.parametrize(("arch", "met"), [("sm_90a", None), ("sm_100a", True)])
def test_nor_for_one_that_it_cannot_do_on_this_card(arch, met):
    blocks = benched("512x512x512", "e4m3", options={"scales": "block"}, cublas=None, cublaslt=None)
    blocks = msgspec.structs.replace(blocks, target=msgspec.structs.replace(blocks.target, arch=arch))
    card = scorecard.score(2, [benched("8x8x8", cublas=1.25, cublaslt=1.1), blocks])
    assert card.goals[0].met is met
    print_bench(out := Console(file=io.StringIO(), width=200), card)
    assert re.findall(r"No library was timed on (\S+)", out.file.getvalue()) == ["512x512x512"]


@pytest.mark.parametrize("gpu", ["b200", "rtx5090"])
def test_on_blackwell_the_suite_has_block_scaled_types_and_two_cases_with_no_cublas(gpu):
    suite = msgspec.json.decode(mmatune("bench", "--list", "--json").stdout, type=list[Problem])
    assert within_reach(suite, GPUS[gpu]) == suite and {"mx", "nv"} < {p.scales for p in suite}
    alone = [p for p in suite if all(refusal_on(GPUS[gpu].arch, name, p) for name in ("cublas", "cublaslt"))]
    assert [(p.b_layout, p.scales) for p in alone] == [("row", "none"), ("col", "block")]


def test_fused_and_invariant_shapes_have_their_own_goals():
    invariance = Invariance(SummationOrder("any"), "", 1.0)
    results = [
        benched("8x8x8", cublas=1.25, cublaslt=1.1),
        benched("8x8x8", options={"activation": "swiglu"}, cublas=1.12, cublaslt=1.2),
        msgspec.structs.replace(
            benched("16x8x8", cublas=0.96), invariance=invariance, of_range="1..16x8x8", search_s=99
        ),
    ]
    goals = {goal.name: (round(goal.value, 2), goal.met) for goal in scorecard.score(3, results).goals}
    assert goals["no shape under 0.97x cublas"] == goals["a mean of 1.10x cublas"] == (1.25, True)
    assert goals["a mean of 1.15x cublas, fused"] == (1.12, False)
    assert goals["a mean of 1.15x cublaslt, fused"] == (1.2, True)
    assert goals["a mean of 0.95x cublas, batch-invariant"] == (0.96, True)
    assert goals["no range's search over 120 s"] == (99, True) and goals["no search over 30 s"][1]


INT4 = {"weights": "int4", "group_size": 128}


def test_quantised_and_grouped_shapes_have_their_own_goals():
    results = [
        benched("1x8192x8192", options=INT4, cublas_dequantised=4.0),
        benched("32x8192x8192", options=INT4, cublas_dequantised=3.24),
        benched("4096x8192x8192", options=INT4, cublas_dequantised=0.85),
        benched("64x8x8", options={"groups": 4}, grouped_mm=1.05),
        benched("256x128x128", "e4m3", options={"groups": 2, "scales": "block"}, deepgemm=None),
        # These count toward none.
        benched("1x512x512", options=INT4, cublas_dequantised=1.0),
        benched("1x8192x8192", options={"weights": "s8"}, cublas_dequantised=1.9),
        benched("64x8x8", options={"groups": 4, "gather": 2}, grouped_mm=9.0),
    ]
    goals = [(g.name, g.value and round(g.value, 2), g.met) for g in scorecard.score(8, results).goals]
    assert goals[:-1] == [
        ("a mean of 3.50x cublas-dequantised, int4 decode", 3.6, True),
        ("no shape under 0.90x cublas-dequantised, int4 prefill", 0.85, False),
        ("a mean of 1.10x grouped-mm, grouped bf16", 1.05, False),
        ("a mean of 1.00x deepgemm, grouped block fp8", None, None),
    ]
    out = Console(file=io.StringIO(), width=200)
    print_bench(out, scorecard.score(8, results))
    said = " ".join(out.file.getvalue().split())
    assert "1x8192x8192* w:s8 12345.6 10000.0 81% 1.90x -" in said
    assert "cublas16 cuBLAS in A's 16-bit type, on weights dequantised beforehand" in said


@pytest.mark.parametrize(("gpu", "met"), [("h100", True), ("h200", None)])
def test_a_published_time_is_labelled_and_decides_only_on_a_like_card(gpu, met):
    result = benched("1024x4096x7168", "e4m3", options={"groups": 4, "scales": "block"}, deepgemm=None)
    target = msgspec.structs.replace(result.target, gpu=gpu)
    card = scorecard.score(1, [msgspec.structs.replace(result, published_h800_us=24691.2, target=target)])
    (goal,) = (goal for goal in card.goals if "published for an H800" in goal.name)
    assert (goal.value, goal.met, card.standings) == (pytest.approx(2), met, {})
    out = Console(file=io.StringIO(), width=200)
    print_bench(out, card)
    assert "24691.2 µs is DeepGEMM's own figure for an H800" in out.file.getvalue()


def test_the_published_times_are_deepgemms_latest():
    if not (path := ROOT.parent / "shared/library-times/deepgemm_h800.csv").exists():
        pytest.skip("../shared is absent")
    theirs = {
        (int(row["groups"]), f"{int(row['groups']) * int(row['m'])}x{row['n']}x{row['k']}"): float(
            row["time_us"]
        )
        for row in csv.DictReader(path.read_text().splitlines())
        if row["layout"] != "dense"
    }
    assert {(p.groups, p.shape): us for p, us in deepgemm_times_us().items()} == pytest.approx(
        theirs, rel=1e-3
    )


def test_every_quantised_and_grouped_case_is_listed_and_has_a_peer():
    problems = [case.problem for case in quantised() + grouped()]
    assert len(listed("--quantised", "--grouped")) == len(problems) == 53
    assert [str(p) for p in problems if refusal(peers(p)[0], p)] == []
    assert "bf16 x nvfp4" in mmatune("bench", "--quantised", "--list").stdout
    assert "--grouped has its own cases" in mmatune("bench", "--grouped", "--groups", 2, status=2).stderr


@pytest.mark.heavy
def test_quantised_weights_are_set_against_dequantised_ones(stub):
    pytest.importorskip("nvmath")
    stub.configure(l2_bytes=2**9)
    done = spawn(stub.env, "bench", "4x32x64", "--weights", "mxfp4", "--trials", 1)
    assert re.search(r"share lt16 .*w:mxfp4 .*\dx .*dequantised beforehand", words(done))
    assert "cublas-dequantised was not timed" in words(done)


def test_the_serving_cases_are_listed_and_take_no_others():
    assert "1..4096x28672x4096" in mmatune("bench", "--serving", "--list").stdout
    assert "its own cases" in mmatune("bench", "--serving", "--quick", status=2).stderr


@pytest.mark.sweep
def test_a_range_is_timed_at_a_sample_of_m(stub):
    options = "--trials", 4, "--batch-invariant", "--json"
    card = json.loads(spawn(stub.env, "bench", "1..20x32x64", *options).stdout)
    assert [(each["problem"]["m"], each["of_range"]) for each in card["results"]] == [
        (m, "1..20x32x64") for m in (1, 16, 20)
    ]
    for each in card["results"]:
        assert each["leaders"][0]["tflops"] == pytest.approx(
            2 * each["problem"]["m"] * 32 * 64 / each["time_us"] / 1e6
        )
        assert "on the card" in each["invariance"]["proof"] and each["baselines"]
    assert card["shapes"] == 3


def test_the_varied_cases_are_told_apart_and_suit_the_card():
    out = Console(file=io.StringIO(), width=200)
    print_suite(out, variety(), {})
    assert "4096x4096x7168 e4m3 block scales" in " ".join(out.file.getvalue().split())
    assert {p.a for p in variety()} - {p.a for p in within_reach(variety(), GPUS["a100"])} == {"e4m3"}


def test_the_widest_report_fits_80_columns():
    results = [
        benched("4096x57344x8192", cublas=2.0, cublaslt=10.5, triton=None),
        benched("4096x8192x28672", "e4m3", cublas=0.5, cublas_fast_accum=0.4, cublaslt=1.0, triton=12.0),
        benched("8x8x8", options={"bias": True, "batch": 2}),
        benched("16384x57344x8192", options={"relu": True}),
    ]
    out = Console(file=io.StringIO(), width=200)
    print_bench(out, scorecard.score(4, results))
    lines = out.file.getvalue().splitlines()
    assert max(len(line.rstrip()) for line in lines) <= 80
    said = [" ".join(line.split()) for line in lines]
    assert "shape type µs roofline share cublas fast cublaslt triton" in said
    assert "4096x57344x8192 bf16 12345.6 10000.0 81% 2.00x - 10.50x -" in said
    assert "geometric mean all 81% 1.00x 0.40x 3.24x 12.00x" in said
    assert {"8x8x8* bf16 12345.6 10000.0 81% - - - -", "* 8x8x8 bf16 -> bf16 (batch 2, bias)"} < set(said)
    assert "Worst 0.500x cublas, on 4096x8192x28672 e4m3 -> bf16" in said
    assert any(re.match(r"Goals .*mean.* 1\.10x cublas.* missed .*1\.000x", line) for line in said)
    assert any(re.fullmatch("triton .*4096x57344x8192.*it is missing", line) for line in said)


def test_a_bug_on_one_shape_does_not_lose_the_next(monkeypatch):
    monkeypatch.setattr(scorecard, "bench", lambda tuner, request, budget: {}[request.problem.shape])
    problems, events = [parse_problem("8x8x8"), parse_problem("16x8x8")], []
    tuner = SimpleNamespace(machine=SimpleNamespace(gpu=GPUS["h100"]), emit=events.append)
    first, second = scorecard.bench_each(tuner, list(map(Case, problems)), lambda _: None)
    assert [event.problem for event in events] == problems
    assert (len(first.failures), len(second.failures)) == (1, 2)
    assert second.failures[1].detail.endswith("KeyError: '16x8x8'")


def test_a_shape_that_fails_is_reported_and_the_rest_are_kept(stub):
    # The first shape fits the card, but not with the share that the runtime leaves free.
    stub.configure(memory_bytes=2_400_000, l2_bytes=2**13)
    done = spawn(stub.env, "bench", "1024x1024x64", "64x32x64", "--trials", 1, status=1)
    assert "1024x1024x64 bf16 -> bf16 failed:" in words(done)
    assert "1 of 2" in words(done)
    (path,) = Path("results").glob("bench-*.json")
    card = json.loads(path.read_text())
    (result,), (failure,) = card["results"], card["failures"]
    assert "memory" in failure["detail"]
    assert [baseline["name"] for baseline in result["baselines"]] == ["cublas", "cublaslt", "triton"]
    assert 0 < result["roofline_us"] < result["time_us"]
    assert result["search_s"] > 0


@pytest.mark.heavy
def test_the_peers_that_are_installed_get_ratios(stub):
    pytest.importorskip("nvmath")
    pytest.importorskip("triton")
    stub.configure(l2_bytes=2**11)
    card = json.loads(
        spawn(stub.env, "bench", "16x32x128", "--dtype", "e4m3", "--trials", 1, "--json").stdout
    )
    (result,) = card["results"]
    timed = {baseline["name"]: baseline for baseline in result["baselines"] if baseline["ratio"]}
    assert set(timed) == set(card["standings"]) == {"cublaslt", "triton"}
    assert timed["cublaslt"]["ratio"] == pytest.approx(7 / result["time_us"], rel=0.01)
    assert "heuristic rank 2" in result["notes"]["cublaslt_choice"]
    assert "promoting every 128" in result["notes"]["triton"]


@pytest.mark.sweep
def test_the_raw_figures_replace_no_other_kind_of_file(stub):
    Path("shapes.csv").write_text("m,n,k")
    assert "--force" in spawn(stub.env, "bench", "64x32x64", "--out", "shapes.csv", status=2).stderr
    assert (Path("shapes.csv").read_text(), stub.log("cuLaunchKernelEx")) == ("m,n,k", [])
