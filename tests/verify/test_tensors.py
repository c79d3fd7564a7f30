"""Errors on a user's own matrices."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from mmatune.errors import InputError
from mmatune.isa.gpus import GPUS
from mmatune.problem import parse_problem
from mmatune.verify.accuracy import Summation, data_for, relative_error

K = 300
A, B = (np.random.default_rng(0).random(shape, np.float32) for shape in ((5, K), (K, 7)))


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def data(a, b, dtype="e4m3", k=K, **options):
    np.save("a.npy", a)
    np.save("b.npy", b)
    return data_for(parse_problem(f"64x64x{k}", dtype, **options), "a.npy,b.npy")


def error(a, b, **options):
    """Each call has files of its own, since a clock may be too coarse to tell two writes apart."""
    name = len(list(Path().iterdir()))
    np.save(f"a{name}.npy", a)
    np.save(f"b{name}.npy", b)
    summation = Summation.by(parse_problem(f"64x64x{K}", "e4m3", **options), GPUS["h100"], "wgmma", 32, 128)
    return relative_error(summation, K, f"a{name}.npy,b{name}.npy")


def test_small_matrices_are_judged_whole():
    a, b = (each.astype(ml_dtypes.float8_e4m3fn).astype(np.float64) for each in (A, B))
    got = Summation("sm_90a", "wgmma", "e4m3", "e4m3", "f32", 128).product(a, b.T)
    assert error(A, B) == pytest.approx(np.linalg.norm(got - a @ b) / np.linalg.norm(a @ b))


def test_the_way_that_the_same_values_are_saved_changes_nothing():
    a, b = (each.astype(ml_dtypes.float8_e4m3fn) for each in (A, B))
    wide = a.astype(np.float32)
    padded = np.stack([wide, 0 * wide])
    forms = [wide.astype(">f8"), wide.astype(ml_dtypes.bfloat16), np.asfortranarray(wide), padded]
    errors = [error(a, b.T.copy()), *(error(form, b) for form in forms)]
    assert errors == pytest.approx([error(a, b)] * len(errors))


@pytest.mark.parametrize(
    ("layout", "order", "axes"), [("col", "C", "NxK"), ("col", "F", "KxN"), ("row", "C", "KxN")]
)
def test_a_square_b_is_read_as_its_layout_stores_it(layout, order, axes):
    square = np.ones((K, K), np.float16, order)
    assert str(data(A, square, b_layout=layout)).endswith(f"b.npy (300x300, read as {axes})")


@pytest.mark.parametrize(("dtype", "ends"), [("e4m3", (-448, 448)), ("s4", (-8, 7)), ("u8", (0, 255))])
def test_values_saturate(dtype, ends):
    a, _ = data((A - 0.5) * 1e6, B, dtype).sample()
    assert (a.values.min(), a.values.max()) == ends
    assert re.search(f"clipped.*{dtype}", str(data((A - 0.5) * 1e6, B, dtype)))
    assert "clipped" not in str(data(A, B, dtype))


@pytest.mark.parametrize(("scales", "counts"), [("tensor", (1, 1)), ("row", (5, 7)), ("block", (15, 3))])
def test_each_scale_brings_what_it_covers_into_range(scales, counts):
    a, b = data(A * 1e-9, B * 1e9, scales=scales).sample()
    assert (len(np.unique(a.scales)), len(np.unique(b.scales))) == counts
    assert a.values.max() == b.values.max() == 448
    assert error(A * 1e-9, B * 1e9, scales=scales) == pytest.approx(5e-4, rel=0.3)


def test_files_are_known_by_their_contents():
    first = data(A, B).fingerprint
    Path("a.npy").rename("c.npy")
    assert data_for(parse_problem(f"1x1x{K}", "e4m3"), "c.npy,b.npy").fingerprint == first
    assert data(A[::-1], B).fingerprint != first


def spoilt(value):
    a = np.ones((200, K), np.float16)
    a[-1, -1] = value
    return a


@pytest.mark.parametrize(
    ("a", "cause"),
    [
        (A[:, :9], "a.npy.*5x9.*300.*MxK"),
        (np.float32(1), "a.npy.*1x1"),
        (spoilt(np.nan), "a.npy.*NaN"),
        (spoilt(-np.inf), "a.npy.*infinity"),
        (0 * A, "a.npy.*zeros$"),
        (A[:0], "a.npy.*no elements"),
        (A * 1e-9, "zeros.*e4m3"),
        (A.astype(complex), "complex128"),
        (A.astype(object), "pickled"),
        (A.astype(ml_dtypes.float8_e5m2), "e5m2.*float32"),
    ],
)
def test_bad_values_are_named(a, cause):
    with pytest.raises(InputError, match=cause):
        data(a, B).sample()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.unlink(), "no .*file"),
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:40]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
        (lambda path: path.write_text("1,2,3\n4,5,6\n"), "not a .npy file"),
    ],
)
def test_bad_files_are_named(spoil, cause):
    data(A, B)
    spoil(Path("b.npy"))
    with pytest.raises(InputError, match=f"b.npy: .*{cause}"):
        data_for(parse_problem(f"1x1x{K}"), "a.npy,b.npy").sample()
