import pytest

from mmatune.errors import InputError
from mmatune.problem import parse_problem
from mmatune.serve.dlpack import View
from mmatune.serve.operands import Operand


def advice(tensor, strides, shape="8x256x256", **options):
    operand = Operand(parse_problem(shape, "e4m3", scales="block", **options).tensor(tensor))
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
