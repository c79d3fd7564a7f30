"""Which of a final's configs wins."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt

from mmatune.launch import Kernel
from mmatune.records import Trial
from mmatune.runtime.values import Timing
from mmatune.search.model import Estimate

_CLEARLY = 2  # times less error
AS_FAST = 1.01  # times the fastest time: so much is given for clearly less error
NEARLY_AS_FAST = 1.025  # by a trial or a prediction, and so perhaps as fast in the final
# Two medians of n samples differ by chance with a standard error of 1.3 interquartile ranges over the root of n.
_TIE = 2 * 1.3


@dataclass(frozen=True)
class Finalist:
    """`estimate` is the cost model's, given the kernel's SASS."""

    trial: Trial
    kernel: Kernel
    estimate: Estimate
    error: float
    timing: Timing | None = None

    @property
    def time_us(self) -> float:
        return (self.timing or self.estimate).time_us


def is_clearly_less(error: float, other: float) -> bool:
    return error < other and _CLEARLY * error <= other


def tied(finalists: Sequence[Finalist]) -> list[Finalist]:
    """Those that cannot be told from the fastest, and itself."""
    fastest = min(finalists, key=lambda f: f.time_us)
    margin = _TIE * fastest.timing.spread_us / sqrt(fastest.timing.samples) if fastest.timing else 0
    return [f for f in finalists if f.time_us - fastest.time_us <= margin]


def preference(trial: Trial) -> tuple[object, ...]:
    """Among equals: the better prediction, then the fewer knobs off their defaults."""
    settings = str(trial.config)
    return trial.predicted_us, settings.count("="), settings


def ranked(finalists: Sequence[Finalist]) -> list[Finalist]:
    """The winner, then the rest by time.

    Of those within the noise or 1% of the fastest, any that is clearly less accurate than another drops out.
    A fixed rule breaks a tie among the rest, so that noise does not pick the winner.
    """
    longest = max(AS_FAST * min(f.time_us for f in finalists), *(f.time_us for f in tied(finalists)))
    close = [f for f in finalists if f.time_us <= longest]
    least = min(f.error for f in close)
    accurate = [f for f in close if not is_clearly_less(least, f.error)]
    winner = min(tied(accurate), key=lambda f: preference(f.trial))
    return [winner, *sorted((f for f in finalists if f is not winner), key=lambda f: f.time_us)]
