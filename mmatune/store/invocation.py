"""The command line of a search, which is kept with its rows so that a later command can say how to resume."""

import json
import sys
from pathlib import Path

import msgspec


class Invocation(msgspec.Struct, frozen=True):
    """`words` follow `mmatune search`, and `folder` is where it ran."""

    folder: str
    words: tuple[str, ...]


def current() -> str | None:
    """This process's, as it is stored. None unless it is `mmatune search`."""
    program = Path(sys.argv[0] if sys.argv else "")
    name = program.parent.name if program.name == "__main__.py" else program.name
    if (name, *sys.argv[1:2]) != ("mmatune", "search"):
        return None
    try:
        # msgspec takes only UTF-8 names.
        return json.dumps({"folder": str(Path.cwd()), "words": sys.argv[2:]})
    except OSError:  # the folder has been deleted
        return None


def decoded(cell: object) -> Invocation | None:
    """A cell that is empty or damaged costs only the exact command."""
    try:
        return msgspec.convert(json.loads(str(cell)), Invocation)
    except (ValueError, msgspec.ValidationError):
        return None
