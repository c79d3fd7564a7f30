"""A workload's file as text, and its text as JSON."""

import json
from pathlib import Path

from mmatune.errors import InputError
from mmatune.workload.rows import line_of, printable

MAX_BYTES = 16 * 2**20


def read_text(path: Path) -> str:
    source = printable(str(path))
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {source}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{source} is over {MAX_BYTES >> 20} MiB, the limit for a file of shapes")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        where = line_of(source, error.object.count(b"\n", 0, error.start) + 1)
        raise InputError(f"{where} is not UTF-8 text; in a spreadsheet, save the file as CSV UTF-8") from None


def parse_json(source: str, text: str) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{line_of(source, error.lineno)}: bad JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source}: bad JSON: {error}") from None
