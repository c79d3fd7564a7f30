"""The `accuracy` command, and what the other commands say of error."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from mmatune.records import OVERFLOW
from tests.cli import TINY, mmatune, result_of, spawn, words

MANUAL = Path(__file__).resolve().parents[2] / "docs" / "accuracy.md"
FP8 = ["64x16x512", "--dtype", "e4m3", "--set", "instr=64x16x32 tile=64x16x128 warps=4x1", *TINY[2:]]


def errors(*arguments):
    rows = json.loads(mmatune("accuracy", *arguments, "--json").stdout)["rows"]
    return {(row["family"], row["promote_k"], row["inputs"]): row["rel_error"] for row in rows}


def test_each_family_has_the_promotions_that_it_can_make():
    table = errors("64x64x128", "--dtype", "f16", "--acc", "f16", "--inputs", "normal")
    assert [(family, promote_k) for family, promote_k, _ in table] == [
        *((family, promote_k) for family in ("wgmma", "mma") for promote_k in (16, 32, 64, None)),
        ("wmma", None),
    ]
    assert "never 0 0 0" in words(mmatune("accuracy", "64x64x128", "--dtype", "s8", "--inputs", "normal"))


def test_illegal_settings_get_the_answer_no():
    assert (
        "exact" in mmatune("accuracy", "8x8x512", "--dtype", "s8", "--set", "promote_k=64", status=1).stderr
    )


def test_the_front_reaches_past_the_budget_with_one_trial_and_is_stored():
    result = result_of(mmatune("search", *FP8, "--max-error", 1e-3, "--trials", 1, "--json"))
    front = result["front"]
    assert result["max_error"] == 1e-3
    assert result["config"] in [point["config"] for point in front]
    assert front[0]["rel_error"] < result["rel_error"] <= 1e-3 < front[-1]["rel_error"]
    assert not any(point["measured"] for point in front)
    report = words(mmatune("report"))
    assert re.search(r"budget\D* 0\.001", report)
    assert "over budget: promote_k=" in report


@pytest.mark.sweep
def test_a_search_resumes_by_the_contents_of_the_files():
    def search(name, rows):
        np.save(name, np.random.default_rng(0).standard_normal((rows, 512)))
        result = result_of(mmatune("search", *FP8, "--inputs", f"{name},{name}", "--trials", 1, "--json"))
        assert f"{name} ({rows}x512, read as MxK)" in result["notes"]["error"]
        return re.findall(r"--search (\d+)", words(mmatune("report")))

    assert [search("x.npy", 4), search("y.npy", 4), search("x.npy", 5)] == [["1"], ["1"], ["2"]]


def test_an_overflow_is_over_the_budget_and_can_be_stored():
    np.save("x.npy", np.full((2, 64), 300.0))
    problem = ["64x16x64", "--dtype", "f16", "--acc", "f16", "--inputs", "x.npy,x.npy"]
    assert set(errors(*problem).values()) == {OVERFLOW}
    assert "error budget" in mmatune("search", *problem, *TINY, status=1).stderr
    mmatune("search", *problem, *TINY, "--max-error", "inf", "--trials", 1)
    assert result_of(mmatune("report", "--json"))["rel_error"] == OVERFLOW
    assert "overflow" in words(mmatune("report"))


@pytest.mark.sweep
def test_a_product_that_overflows_the_output_is_named_by_every_command():
    np.save("x.npy", np.random.default_rng(0).uniform(0, 60, (16, 256)))
    problem = ["16x16x256", "--dtype", "f16", "--inputs", "x.npy,x.npy"]
    for command in ["search"], ["emit", "--out", "gemm"]:
        assert "overflows f16" in mmatune(*command, *problem, *TINY, status=1).stderr
    assert "overflows f16" in words(mmatune("accuracy", *problem))
    for cure in ["--out-dtype", "f32"], ["--alpha", 0.1]:
        mmatune("emit", *problem, *cure, *TINY, "--out", "gemm")
    outlier = np.random.default_rng(0).standard_normal((4096, 256))
    np.save("b.npy", outlier[:300])
    outlier[777] *= 3000
    np.save("a.npy", outlier)
    assert "overflows f16" in mmatune("search", *problem[:-1], "a.npy,b.npy", *TINY, status=1).stderr
    sums = ["--acc", "f16", "--out-dtype", "f32", "--set", "promote_k=never"]
    assert "sums overflow f16" in mmatune("search", *problem, *sums, *TINY, status=1).stderr


@pytest.mark.sweep
def test_a_detour_is_explained():
    said = words(mmatune("emit", "64x16x101", *TINY, "--out", "gemm"))
    (result,) = json.loads(Path("gemm/best.json").read_text())["results"]
    assert "repacked" in result["notes"]["detours"]
    detours = result["notes"]["detours"].split("; ")
    assert len(detours) == 2
    assert all(detour in said for detour in detours)


def manual_rows():
    """The rows of the manual's table of error against promote_k: options, then a figure for each column."""
    rows = re.findall(r"^\| `(--dtype[^`]*)` \| (\w+) \|(.*)\|$", MANUAL.read_text(), re.MULTILINE)
    return [(options, inputs, cells.replace("|", " ").split()) for options, inputs, cells in rows]


@pytest.mark.sweep
@pytest.mark.sample(every=6)
@pytest.mark.parametrize(("options", "inputs", "figures"), manual_rows())
def test_the_figures_of_the_manual_are_current(options, inputs, figures):
    for promote_k, figure in zip((32, 128, 512, "never"), figures, strict=True):
        if figure != "-":
            pin = f"promote_k={promote_k}"
            table = errors("64x64x16384", *shlex.split(options), "--inputs", inputs, "--set", pin)
            assert next(iter(table.values())) == pytest.approx(float(figure), rel=0.05, abs=0)


@pytest.mark.sweep
def test_on_a_card_only_points_that_were_timed_are_called_measured(stub):
    done = spawn(stub.env, "search", *FP8, "--max-error", 1e-3, "--trials", 1, "--no-cublas", "--json")
    result = result_of(done)
    assert len(result["front"]) > 1
    assert [point["config"] for point in result["front"] if point["measured"]] == [result["config"]]
    assert "predicted" in words(mmatune("report"))


def test_emulate_clips_an_input_that_overflows_and_says_so():
    mmatune("emit", "1x16x512", *FP8[1:], "--out", "gemm")
    np.save("a.npy", np.concatenate([[500.0], np.ones(511)]))
    arguments = ["gemm/kernel.ptx", "gemm/launch.json", "--input", "a=a.npy", "--output", "d.npy", "--json"]
    report = json.loads(mmatune("emulate", *arguments).stdout)
    assert re.search(r"\b1 value.*clipped.*e4m3", report["detail"])
    assert 0 < report["rel_error"] < 1e-2
    assert np.isfinite(np.load("d.npy")).all()


@pytest.mark.sweep
def test_a_search_for_triton_has_the_error_of_tritons_own_fp8_mma():
    arguments = [
        "search",
        "16x64x1024",
        "--dtype",
        "e4m3",
        "--for",
        "triton",
        "--set",
        "family=mma tile=16x64x128",
    ]
    result = result_of(mmatune(*arguments, "--trials", 1, "--json"))
    mmatune("export", "--format", "triton", "--out", "gemm")
    (shape,) = json.loads(Path("gemm/triton.json").read_text())["shapes"]
    assert shape["configs"][0]["rel_error"] == pytest.approx(result["rel_error"])
