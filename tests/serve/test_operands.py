import pytest

from mmatune.errors import InputError
from mmatune.problem import parse_problem
from mmatune.serve.dlpack import ELEMENTS, Form, View
from mmatune.serve.operands import Operand


def advice(tensor, strides, shape="8x256x256", row_major_a=False, **options):
    spec = parse_problem(shape, "e4m3", scales="block", **options).tensor(tensor)
    operand = Operand(spec, needs_row_major_a=row_major_a)
    with pytest.raises(InputError) as caught:
        operand.check(View(16, operand.forms[0]._replace(strides=strides), False, None))
    return str(caught.value).partition("in elements; ")[2]


def test_a_square_weight_is_first_told_to_be_transposed():
    for said in (
        advice("b", (256, 1)),
        advice("b", (256, 1), ldb=272),
        advice("b", (65536, 256, 1), batch=2),
        advice("scale_b", (2, 1)),
    ):
        assert said.index("N x K") < said.index(".mT") < said.index("copy")


def test_what_cannot_be_an_untransposed_weight_is_to_be_copied():
    for said in (
        advice("b", (1, 272)),
        advice("b", (128, 1), "8x128x256"),
        advice("a", (1, 256), "256x8x256"),
    ):
        assert "copy" in said and ".mT" not in said


@pytest.mark.parametrize(
    ("tensor", "strides", "options"),
    [
        ("c", (8 * 144, 144, 1), {"ldd": 144}),
        ("a", (8 * 256, 1, 8), {"a_layout": "col"}),
        ("a", (16 * 256, 1, 16), {"a_layout": "col", "lda": 16}),
        ("b", (144 * 256, 144, 1), {"b_layout": "row", "ldb": 144}),
        ("b", (128 * 272, 1, 272), {"ldb": 272}),
    ],
)
def test_the_options_that_are_advised_take_those_strides(tensor, strides, options):
    said = advice(tensor, strides, "8x128x256", batch=2)
    assert said.endswith("tune with " + " and ".join(f"{name}={value!r}" for name, value in options.items()))
    operand = Operand(parse_problem("8x128x256", "e4m3", batch=2, **options).tensor(tensor))
    assert operand.forms[0].strides == strides


def test_no_option_is_advised_where_none_can_help():
    gap = advice("c", (4096, 256, 1), batch=2)
    assert "batch" in gap
    for said in (
        gap,
        advice("c", (1, 8)),
        advice("c", (0, 1)),
        advice("a", (512, 2)),
        advice("a", (1, 8), row_major_a=True),
    ):
        assert "copy" in said and "tune" not in said


def check_scaled(tensor, element, shape, strides, dtype="nvfp4", **options):
    spec = parse_problem("128x200x128", dtype, **options).tensor(tensor)
    Operand(spec).check(View(16, Form(ELEMENTS[element], shape, strides), False, None))


def test_block_scaled_operands_come_in_pytorchs_types_or_as_bytes():
    for element in ("float4_e2m1fn_x2", "uint8"):
        check_scaled("a", element, (128, 64), (64, 1))
        check_scaled("b", element, (64, 200), (1, 64))
    check_scaled("scale_a", "float8_e4m3fn", (1024,), (1,))
    check_scaled("scale_b", "uint8", (2, 2, 32, 4, 4), (1024, 512, 16, 4, 1))
    check_scaled("scale_b", "float8_e8m0fnu", (256, 4), (4, 1), "mxfp8")
    check_scaled("scale_b", "float8_e4m3fn", (200, 8), (8, 1), scale_layout="row")


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (("scale_a", "float8_e4m3fn", (128, 8), (8, 1)), "tiled already, flatten"),
        (("scale_b", "float8_e4m3fn", (200, 8), (8, 1)), "takes 2048 scales, tiled"),
        (("scale_b", "uint8", (256, 8), (1, 256)), "as they lie in memory"),
        (("scale_a", "uint8", (8, 128), (128, 1)), "takes 1024 scales, tiled"),
        (("scale_a", "uint8", (128, 8, 1), (8, 1, 1)), "takes 1024 scales, tiled"),
        (("scale_a", "float8_e8m0fnu", (1024,), (1,)), "float8_e4m3fn or uint8"),
        (("a", "uint8", (128, 128), (128, 1)), r"takes \(128, 64\)"),
    ],
)
def test_untiled_scales_and_unpacked_codes_are_refused(given, words):
    with pytest.raises(InputError, match=words):
        check_scaled(*given)
