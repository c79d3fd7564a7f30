"""The name that tells one export from another in a C or C++ program."""

import re

from mmatune.errors import InputError

DEFAULT_NAME = "gemm"
LONGEST_NAME = 64


def check_name(name: str) -> str:
    """It is only ever a prefix, so a keyword will do. The languages reserve the underscores that are refused."""
    if len(name) > LONGEST_NAME or not re.fullmatch(r"[A-Za-z](_?[A-Za-z0-9])*", name):
        raise InputError(
            f"bad name {name[:LONGEST_NAME]!r}; use a C identifier of up to {LONGEST_NAME} characters that starts "
            "with a letter and has underscores only singly and inside, as in qkv_proj"
        )
    return name
