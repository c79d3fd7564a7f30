"""The messages between a `Card` and its worker. They are pickled, over a private socket pair."""

from dataclasses import dataclass
from typing import Any, Literal

from mmatune.runtime.values import Failure

# A kernel's place in the request, or a baseline's name.
Who = int | str
Job = Literal["start", "measure", "final", "run", "overlaps", "residency", "free_bytes"]
Request = tuple[Job, tuple[Any, ...]]


@dataclass(frozen=True)
class Status:
    """Who is to blame if the worker dies now, and what of theirs is running under the time limit."""

    who: Who | None
    running: str | None = None


@dataclass(frozen=True)
class Lost:
    """A kernel or a baseline took the worker down, and the rest of the request with it."""

    who: Who
    failure: Failure
