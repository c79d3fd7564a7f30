"""A scatter plot of time against error, in plain characters."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, floor, log10

from mmatune.report.console import microseconds

_ROWS = 8
_ZERO_COLUMNS = 5  # a logarithmic axis has no zero, so it gets a place of its own at the left
_TICK_COLUMNS = 7


@dataclass(frozen=True)
class Mark:
    label: str
    error: float
    time_us: float


@dataclass(frozen=True)
class _ErrorAxis:
    """From one power of ten to another, over columns `first` to `last`."""

    low: int
    high: int
    first: int
    last: int

    def column(self, error: float) -> int:
        if not error:
            return 0
        share = (log10(error) - self.low) / (self.high - self.low)
        return self.first + round(share * (self.last - self.first))

    def holds(self, error: float) -> bool:
        return self.low <= log10(error) <= self.high if error else self.first > 0

    @property
    def ticks(self) -> dict[int, str]:
        step = ceil(_TICK_COLUMNS * (self.high - self.low) / (self.last - self.first))
        powers = range(self.low, self.high + 1, step)
        zero = {0: "0"} if self.first else {}
        return zero | {self.column(10.0**power): f"1e{power}" if power else "1" for power in powers}


def plot(marks: Sequence[Mark], budget: float | None, width: int) -> list[str]:
    """Lines of at most `width` characters. The budget is a column of colons, if the axis reaches it."""
    slowest, fastest = max(m.time_us for m in marks), min(m.time_us for m in marks)
    rows = _ROWS if microseconds(slowest) != microseconds(fastest) else 1
    times = {0: f"{microseconds(slowest)} µs", rows - 1: f"{microseconds(fastest)} µs"}
    margin = max(map(len, times.values()))
    columns = width - margin - 2
    axis = _axis([mark.error for mark in marks], budget, columns - _TICK_COLUMNS)

    grid = [[" "] * columns for _ in range(rows)]
    above = [" "] * columns
    if budget is not None and axis.holds(budget):
        for line in grid:
            line[axis.column(budget)] = ":"
        _write(above, max(axis.column(budget) - 3, 0), "budget")
    elif budget is not None:
        right = budget > max(mark.error for mark in marks)
        _write(above, columns if right else 0, "budget ->" if right else "<- budget")
    for mark in marks:
        row = round((slowest - mark.time_us) / (slowest - fastest) * (rows - 1)) if rows > 1 else 0
        _write(grid[row], axis.column(mark.error), mark.label)

    rule, below = ["-"] * columns, [" "] * columns
    for column, text in axis.ticks.items():
        rule[column] = "+"
        _write(below, column, text)
    lines = [
        f"{'':{margin}}  {''.join(above)}",
        *(f"{times.get(row, ''):>{margin}} |{''.join(line)}" for row, line in enumerate(grid)),
        f"{'':{margin}} +{''.join(rule)}",
        f"{'error':>{margin}}  {''.join(below)}",
    ]
    return [line.rstrip() for line in lines if line.strip()]


def _axis(errors: Sequence[float], budget: float | None, last: int) -> _ErrorAxis:
    """It stretches by a power of ten to take in the budget, and no further."""
    powers = [log10(error) for error in errors if error] or [0.0]
    if budget and floor(min(powers)) - 1 <= log10(budget) <= ceil(max(powers)) + 1:
        powers.append(log10(budget))
    low = floor(min(powers))
    return _ErrorAxis(low, max(ceil(max(powers)), low + 1), _ZERO_COLUMNS if 0 in errors else 0, last)


def _write(line: list[str], column: int, text: str) -> None:
    """At the nearest place where it covers no other label."""
    places = sorted(range(len(line) - len(text) + 1), key=lambda at: (abs(at - column), -at))
    at = next((at for at in places if set(line[at : at + len(text)]) <= {" ", ":"}), places[0])
    line[at : at + len(text)] = text
