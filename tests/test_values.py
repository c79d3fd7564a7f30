"""Problems, knobs and launches, as they are read from users."""

import os
import subprocess
import sys

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmatune.config import Config, check_pins, parse_pins
from mmatune.errors import InputError
from mmatune.isa.types import BF16
from mmatune.launch import parse_launch
from mmatune.problem import Activation, parse_problem
from mmatune.records import Counts, Result, Target, to_json
from tests.kernels import plan_for


@pytest.mark.parametrize(
    ("dtype", "a", "acc", "out"),
    [("BF16", "bf16", "f32", "bf16"), ("torch.float16", "f16", "f32", "f16"), ("fp8", "e4m3", "f32", "bf16")],
)
def test_types_and_their_defaults(dtype, a, acc, out):
    problem = parse_problem("16X1280X1024", dtype)
    assert (problem.m, problem.n, problem.k, problem.a, problem.acc, problem.out) == (
        16,
        1280,
        1024,
        a,
        acc,
        out,
    )


@pytest.mark.parametrize("shape", ["", "64x64", "0x8x8", "8x8x1e3", "8x-8x8", "8x8x8x8", "8x8x" + "9" * 15])
def test_bad_shapes(shape):
    with pytest.raises(InputError, match=r"shape|must be from"):
        parse_problem(shape)


def test_settings_in_any_spelling():
    pins = parse_pins(["Promote-K=NEVER", "tile=128X256X64, swizzle = none stages=4"])
    assert pins == {"tile": (128, 256, 64), "swizzle": 0, "promote_k": None, "stages": 4}
    assert check_pins({"tile": [128, 256, 64]}) == {"tile": (128, 256, 64)}


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("stage=4", "'stage'.* stages"),
        ("stages", "knob=value"),
        ("stages=", "''.* stages"),
        ("stages=0", "'0'.* stages"),
        ("stages=never", "'never'.* stages"),
        ("swizzle=48", "'48'.* 32.* 64.* 128"),
        ("tile=128x256", "'128x256'.* tile=128x256x64"),
        ("family=wgmma;ret", "'wgmma;ret'.* family"),
        ("stages=3 stages=4", "twice"),
    ],
)
def test_bad_settings_name_the_cause(setting, cause):
    with pytest.raises(InputError, match=cause):
        parse_pins([setting])


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(st.sampled_from(Config.__struct_fields__), st.text("0123456789xnever-. ", max_size=12))
def test_a_setting_is_refused_or_survives_printing(knob, text):
    try:
        pins = parse_pins([f"{knob}={text}"])
    except InputError as error:
        assert knob in str(error)
    else:
        config = msgspec.structs.replace(plan_for().config, **pins)
        assert Config(**parse_pins([str(config)])) == config


def test_a_launch_survives_json():
    launch = plan_for().launch()
    assert parse_launch(to_json(launch)) == launch
    with pytest.raises(InputError, match="exactly one"):
        parse_launch(to_json(launch).replace(b'"u32": 256', b'"u32": 256, "u64": 1'))


def test_encoding_rounds_once():
    just_over_a_tie = 1 + 2.0**-8 + 2.0**-40
    assert BF16.encode(just_over_a_tie).astype(np.float64) == 1 + 2.0**-7


def test_a_tensor_knows_its_shapes_and_bytes():
    problem = parse_problem(
        "130x300x257", "e4m3", a_layout="col", lda=144, batch=2, scales="block", bias=True
    )
    assert problem.inputs == ("a", "b", "bias", "scale_a", "scale_b")
    a, bias = problem.tensor("a"), problem.tensor("bias")
    assert (a.logical_shape, a.stored_shape, a.contiguous, a.nbytes) == (
        (2, 130, 257),
        (257, 130),
        "M",
        2 * 257 * 144,
    )
    assert (bias.logical_shape, bias.is_matrix, bias.nbytes) == ((1, 1, 300), False, 600)
    assert [problem.tensor(name).stored_shape for name in ("scale_a", "scale_b")] == [(3, 130), (3, 3)]


def test_relu_has_one_spelling_and_an_unknown_activation_is_refused():
    assert parse_problem("8x8x8", activation="ReLU") == parse_problem("8x8x8", relu=True)
    assert parse_problem("8x8x8", activation="none") == parse_problem("8x8x8")
    with pytest.raises(InputError, match=r"'tanh'.* relu"):
        parse_problem("8x8x8", activation="tanh")


def test_the_bounds_of_an_activation_that_dips_hold_all_of_its_values():
    silu = Activation("silu", "SiLU", lambda x: x / (1 + np.exp(-x)), 1, minimum_at=-1.2784645427610738)
    low, high = np.sort(np.random.default_rng(0).normal(0, 3, (2, 200)), axis=0)
    values = silu.reference(np.linspace(low, high, 2001))
    np.testing.assert_allclose(silu.bounds(low, high), [values.min(axis=0), values.max(axis=0)], atol=1e-5)


@pytest.mark.parametrize(
    ("note", "stage"),
    [
        ("the final's times may be off: heat", "final"),
        ("for 2 of the trials, heat", "trials"),
        ("power cap", None),
    ],
)
def test_an_earlier_releases_note_on_a_disturbance_fills_the_field(note, stage):
    plan, target = plan_for(), Target("h100", "sm_90a", "13.0")
    result = Result(plan.problem, target, plan.config, True, 1.0, 0.0, "gpu", Counts(1, 0, 0, 0))
    stored = msgspec.json.decode(to_json(result)) | {"notes": {"disturbed": note}}
    del stored["disturbed"], stored["depends_on"]
    assert msgspec.convert(stored, Result).disturbed == stage


def test_a_name_that_the_locale_cannot_spell_is_escaped(tmp_path):
    (tmp_path / "shapes.csv").write_text("name,m,n,k\nSi\u00eb,8,8,16\n", encoding="utf-8")
    command = [sys.executable, "-m", "mmatune", "shapes", tmp_path / "shapes.csv"]
    done = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, rb"Si\xeb" in done.stdout) == (0, True)
