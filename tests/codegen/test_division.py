"""No kernel divides at run time, so the reciprocals that stand in must be exact."""

import random

import numpy as np
import pytest

from mmatune.codegen.ptx.builder import Builder
from mmatune.plan.divisors import DIVIDEND_LIMIT, divisor
from tests.verify.emulator.snippets import words

DIVISORS = [1, 3, 6, 7, 19, 641, 65535, 2**30 + 1]


def hard_dividends(by, limit):
    """Those beside a multiple, where an error in the reciprocal shows first."""
    rng, top = random.Random(by), (limit - 1) // by * by
    multiples = [0, by, top, *(rng.randrange(0, limit, by) for _ in range(7))]
    return [0, limit - 1, *(min(max(each + step, 0), limit - 1) for each in multiples for step in (-1, 0, 1))]


def quotients(dividends, divide):
    ptx = Builder(programmatic=False)
    ptx.emit("st.global.u32", "[mine]", divide(ptx.compute("b32", "ld.global.u32", "[mine]")))
    assert "div." not in ptx.body()
    return words(ptx.body(), np.array(dividends, np.uint32).tobytes(), threads=32)[:32].tolist()


@pytest.mark.parametrize("by", DIVISORS)
def test_by_a_constant(by):
    dividends = hard_dividends(by, 2**32)
    assert quotients(dividends, lambda x: x // by) == [x // by for x in dividends]


@pytest.mark.parametrize("by", DIVISORS)
def test_by_a_parameter(by):
    dividends, numbers = hard_dividends(by, DIVIDEND_LIMIT), divisor("d", by)
    found = quotients(dividends, lambda x: x.over("d", lambda name: x.ptx.variable(numbers[name])))
    assert found == [x // by for x in dividends]
