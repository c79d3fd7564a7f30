"""A kernel divides by a parameter through its reciprocal, which is a parameter too."""

from mmatune.arithmetic import ceil_div

DIVIDEND_LIMIT = 2**31


def divisor(name: str, value: int) -> dict[str, int]:
    """For x below the limit, x // value is the high word of 2x * magic, shifted right."""
    shift = (value - 1).bit_length()
    return {name: value, f"{name}_magic": ceil_div(DIVIDEND_LIMIT << shift, value), f"{name}_shift": shift}
