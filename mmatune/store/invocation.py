"""The command line of a search, which is kept with its rows so that a later command can say how to resume."""

import json
import re
import sys
from itertools import pairwise
from pathlib import Path

import msgspec

from mmatune.problem import parse_shape


class Invocation(msgspec.Struct, frozen=True):
    """`words` follow `mmatune search`, and `folder` is where it ran."""

    folder: str
    words: tuple[str, ...]

    @property
    def shapes(self) -> list[tuple[int, int, int]]:
        """Its MxNxK arguments, unless it is a workload's, whose row lists them."""
        if any(word.partition("=")[0] == "--shapes" for word in self.words):
            return []
        named = (word for before, word in pairwise(("", *self.words)) if before != "--db")
        return [
            parse_shape(word)
            for word in named
            if re.fullmatch(r"(?i)\s*([0-9]{1,20}x){2}[0-9]{1,20}\s*", word)
        ]


def current() -> str | None:
    """This process's, as it is stored. None unless it is `mmatune search`."""
    program = Path(sys.argv[0] if sys.argv else "")
    name = program.parent.name if program.name == "__main__.py" else program.name
    if (name, *sys.argv[1:2]) != ("mmatune", "search"):
        return None
    try:
        return json.dumps(
            {"folder": str(Path.cwd()), "words": sys.argv[2:]}
        )  # msgspec takes only UTF-8 names
    except OSError:  # the folder has been deleted
        return None


def decoded(cell: object) -> Invocation | None:
    """A cell that is empty or damaged costs only the exact command."""
    try:
        return msgspec.convert(json.loads(str(cell)), Invocation)
    except (ValueError, msgspec.ValidationError):
        return None
