"""What every reader gives: rows that are not yet problems, and the faults of those that cannot be."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

from mmatune import errors
from mmatune.errors import InputError, MmatuneError, NoAnswerError
from mmatune.records import Use

Options = Mapping[str, Any]  # arguments of `parse_problem`
Parser = Callable[[], None]  # of a file whose rows have been counted; it adds them to the reading

_Key = TypeVar("_Key", bound=Hashable)
Record = tuple[int, _Key, int]  # a line's number, what it holds, and how many lines it stands for

MAX_ROWS = 200_000
MOST_NAMED = 50  # of the rows that cannot be used
FNUZ_NOTE = "AMD's fnuz types are read as NVIDIA's e4m3 and e5m2"


class Row(NamedTuple):
    """`options` holds only what the file says. Its `activation` is fused if the problem allows that."""

    use: Use
    shape: str
    options: Options = MappingProxyType({})
    activation: str | None = None


@dataclass
class Reading:
    """`faults` has an entry for every place that was read, in order: None unless something is wrong there."""

    rows: list[Row] = field(default_factory=list)
    faults: dict[str, MmatuneError | None] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)  # in order, each once
    has_model: bool = False
    counted: int = 0
    may_have_more_faults: bool = False

    def count(self, source: str, rows: int) -> None:
        """Rows are counted before any is parsed, so that too many are refused at once."""
        self.counted += rows
        if self.counted > MAX_ROWS:
            raise InputError(
                f"{source} takes the workload past its limit of {MAX_ROWS:,} different rows; "
                "give a part of it, or write shapes that differ only in M as one, as in 1..8192x4096x4096"
            )

    def tally(self, source: str, lines: Iterable[tuple[int, _Key]], apart: int = 1000) -> list[Record[_Key]]:
        """Numbered lines, counted. After the first `apart`, a line that repeats another only adds to its count."""
        found: list[list[Any]] = []
        latest: dict[_Key, list[Any]] = {}
        for number, key in lines:
            if number > apart and (earlier := latest.get(key)):
                earlier[2] += 1
            else:
                self.count(source, 1)
                latest[key] = record = [number, key, 1]
                found.append(record)
        return [(number, key, repeats) for number, key, repeats in found]

    @contextmanager
    def at(self, *places: str) -> Iterator[None]:
        """An error in the block is blamed on these places, and reading goes on."""
        for place in places:
            self.faults.setdefault(place, None)
        try:
            yield
        except (InputError, NoAnswerError) as error:
            self.blame(error, *places)

    def blame(self, error: MmatuneError, *places: str) -> None:
        for place in places:
            self.faults[place] = self.faults.get(place) or error.with_traceback(None)

    def note(self, text: str) -> None:
        self.notes.setdefault(text)

    def require_sound(self, advice: str = "") -> None:
        """Raise one error for all the faults. If there are several, each is a note on it.

        `advice` is for a reading that has sound rows too.
        """
        faults = {place: error for place, error in self.faults.items() if error}
        if not faults:
            return
        kind = NoAnswerError if all(isinstance(e, NoAnswerError) for e in faults.values()) else InputError
        lines = [f"{place}: {error}" for place, error in faults.items()]
        advice = f"; {advice}" if advice and len(faults) < len(self.faults) else ""
        if len(faults) == 1:
            raise kind(lines[0] + advice)
        if len(faults) == len(self.faults) and len(set(map(str, faults.values()))) == 1:
            raise kind(f"{lines[0]} (and the same for every other row)")
        more = f", of which the first {MOST_NAMED} are named" if len(faults) > MOST_NAMED else ""
        least = "at least " if self.may_have_more_faults else ""
        error = kind(f"{least}{len(faults):,} of {len(self.faults):,} rows cannot be used{more}{advice}")
        for line in lines[:MOST_NAMED]:
            error.add_note(line)
        raise error


def line_of(source: str, number: int) -> str:
    return f"{source} line {number}"


def printable(text: str) -> str:
    """A file's text as one line that cannot steer a terminal."""
    return errors.printable(" ".join(text.split()))


def quoted(text: object) -> str:
    """A file's value for a message."""
    whole = repr(text)
    return whole if len(whole) <= 70 else f"{whole[:67]}..."
