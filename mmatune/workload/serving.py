"""How a model is served."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from mmatune.errors import InputError
from mmatune.problem import MAX_EXTENT, MAX_RANGE
from mmatune.workload.rows import quoted


@dataclass(frozen=True)
class Serving:
    """What a config.json does not hold. With `own_type`, the user's --dtype replaces the checkpoint's.

    Each of `tokens` is a pass, over one number of them or over any in a range. `is_dense` is for a compiler to
    which no grouped product can be exported. The card's `arch` decides what becomes of fp4 activations.
    """

    tokens: Sequence[range] = ()
    tp: int | None = None
    own_type: bool = False
    ep: int | None = None
    is_dense: bool = False
    arch: str = "sm_90a"


def parse_tokens(text: str) -> list[range]:
    words = [word.strip() for word in text.split(".." if ".." in text else ",")]
    # A leading zero is a sign of 4,096.
    if not all(re.fullmatch("[1-9][0-9]{0,9}", word) and int(word) <= MAX_EXTENT for word in words):
        raise InputError(
            f"--tokens is {quoted(text)}; give whole numbers from 1 to {MAX_EXTENT}, as in 1,16,4096, "
            "or one range, as in 1..8192"
        )
    numbers = list(map(int, words))
    if ".." not in text:
        return [range(number, number + 1) for number in dict.fromkeys(numbers)]
    if len(numbers) != 2 or not numbers[0] <= numbers[1] <= MAX_RANGE:
        raise InputError(
            f"--tokens is {quoted(text)}; a range has two ends, rises, and lies within 1..{MAX_RANGE}"
        )
    return [range(numbers[0], numbers[1] + 1)]
