"""The problem options, from the command line to a kernel's result."""

import json
import re
import shlex
from pathlib import Path

import msgspec
import numpy as np
import pytest

from mmatune.problem import ACTIVATIONS, Problem
from tests.cli import PLAIN, TINY, mmatune, result_of, words

FILES = ("gemm/kernel.ptx", "gemm/launch.json")
NARROW = ("--set", "family=wgmma tile=64x16x128 stages=2", *PLAIN)
SMALL = ("--set", "tile=32x32x32 split_k=1 stream_k=no")


def emulated(**inputs):
    options = []
    for name, values in inputs.items():
        np.save(f"{name}.npy", values)
        options += ["--input", f"{name}={name}.npy"]
    mmatune("emulate", *FILES, "--strict", *options, "--output", "d.npy")
    return np.load("d.npy")


def test_ones_times_ones_plus_pi_through_wmma():
    mmatune("emit", "8x8x4", "--dtype", "f64", "--beta", 1, "--set", "family=wmma", "--out", "gemm")
    assert "wmma.mma" in Path(FILES[0]).read_text()
    d = emulated(a=np.ones((8, 4)), b=np.ones((4, 8)), addend=np.full((8, 8), 3.14))
    assert d.tolist() == [[4 + 3.14] * 8] * 8


@pytest.mark.parametrize("kernel", [("--gpu", "h100", *TINY), ("--gpu", "a100", *SMALL)])
def test_a_fused_padded_batch_gives_what_numpy_does(kernel):
    options = "--alpha 0.5 --beta -2 --bias --relu --lda 48 --ldb 43 --ldd 25 --batch 2 --out-dtype f32"
    mmatune("emit", "17x21x40", *options.split(), *kernel, "--out", "gemm")
    problem = json.loads(Path(FILES[1]).read_text())["problem"]
    assert [problem[name] for name in ("lda", "ldb", "ldd")] == [48, 43, 25]
    rng = np.random.default_rng(0)
    a, b, c, bias = (rng.integers(-4, 5, shape) for shape in ((2, 17, 40), (2, 40, 21), (2, 17, 21), 21))
    assert np.array_equal(emulated(a=a, b=b, addend=c, bias=bias), np.maximum(0.5 * a @ b - 2 * c + bias, 0))


@pytest.mark.sweep
@pytest.mark.parametrize("scales", ["tensor", "row", "block"])
def test_scales_reach_the_bundle(scales):
    arguments = ["20x24x300", "--dtype", "e4m3", "--scales", scales, *NARROW]
    assert result_of(mmatune("emit", *arguments, "--out", "gemm", "--json"))["problem"]["scales"] == scales
    assert {"pointer": "scale_b"} in json.loads(Path(FILES[1]).read_text())["params"]
    assert mmatune("emulate", *FILES, "--strict").stdout.startswith("ok")


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        (["64x64x1001"], "repacked.* 2002 B"),
        (["16x50257x64"], "output.* 100514 B"),
        (["64x64x128", "--dtype", "e4m3", "--b-layout", "row"], "K contiguous.*e4m3.* B "),
    ],
)
def test_an_awkward_problem_is_served_and_the_report_says_why(arguments, why):
    assert re.search(why, words(mmatune("search", *arguments, *NARROW, "--predict", "--trials", 2)))
    mmatune("export", "--out", "gemm")
    assert mmatune("emulate", *FILES, "--strict", "--cta", 0).stdout.startswith("ok")


@pytest.mark.sweep
def test_searches_of_one_shape_are_told_apart():
    variants = [(*SMALL, "--gpu", "a100"), (*SMALL, "--gpu", "l40s"), (*SMALL, "--gpu", "a100", "--relu")]
    outputs = [mmatune("search", "32x32x64", "--predict", "--trials", 1, *each).stdout for each in variants]

    def exported(*command):
        mmatune(*command)
        (result,) = json.loads(Path("gemm-32x32x64/best.json").read_text())["results"]
        return result["target"]["gpu"], result["problem"].get("relu", False)

    hints = [output.splitlines()[-1] for output in outputs]
    assert [exported(*shlex.split(hint)[2:]) for hint in hints] == [
        ("a100", False),
        ("l40s", False),
        ("a100", True),
    ]
    assert [line for line in mmatune("report").stdout.splitlines() if line.startswith("Next")] == hints
    assert exported("export", "--gpu", "L40S", "--out", "gemm-32x32x64") == ("l40s", False)
    assert "bf16 on a100" in mmatune("report", "--gpu", "h200", status=2).stderr


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_is_chosen_by_its_name(name):
    (problem,) = json.loads(mmatune("bench", "8x16x32", "--list", "--json", "--activation", name).stdout)
    assert msgspec.convert(problem, Problem).epilogue.activation == ACTIVATIONS[name]


def test_relu_has_one_spelling_in_json():
    spellings = (["--relu"], ["--activation", "ReLU"], ["--relu", "--activation", "relu"])
    assert len({mmatune("bench", "8x8x8", "--list", "--json", *each).stdout for each in spellings}) == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--lda 63", "lda is 63"),
        ("--batch 0", "batch is 0"),
        ("--alpha nan", "alpha is nan"),
        ("--dtype s8 --beta 0.5", "beta is 0.5"),
        ("--scales row", "fp8"),
        ("--dtype e4m3 --scales tile", "scales 'tile'"),
        ("--dtype s4 --ldb 65", "ldb is 65"),
        ("--activation tanhh", "activation 'tanhh'"),
    ],
)
@pytest.mark.parametrize("command", ["search", "verify", "emit --out gemm", "bench --list", "accuracy"])
def test_bad_input_gets_one_line_and_exit_2(command, options, cause):
    done = mmatune(*command.split(), "64x64x64", *options.split(), status=2)
    assert cause in done.stderr
    assert (done.stderr.count("\n"), done.stdout, list(Path().iterdir())) == (1, "", [])
