"""What the runtime hands back. Importing this module does not touch CUDA."""

from collections.abc import Iterable
from typing import Literal

import msgspec

OLDEST_CUDA = 13000
# Stored times are reused only under the same number. Raise it with any change to the data, the check or the
# timer that could change a kernel's time or verdict.
TIMING_METHOD = 2


class Device(msgspec.Struct, frozen=True):
    """A card, as its driver describes it. `clock_mhz` and `dram_bytes_per_s` are nominal peaks.

    `cuda` is the newest CUDA that the driver runs, as 1000 * major + 10 * minor.
    """

    name: str
    arch: str
    sm_count: int
    smem_per_block: int
    l2_bytes: int
    memory_bytes: int
    clock_mhz: float
    dram_bytes_per_s: float
    driver: str
    ordinal: int = 0
    uuid: str = ""
    cuda: int = OLDEST_CUDA

    @property
    def model(self) -> tuple[str, str, int, int]:
        """Equal for cards whose times may be compared. A name alone may also be that of a part of the card."""
        return self.name, self.arch, self.sm_count, self.l2_bytes


class Timing(msgspec.Struct, frozen=True, tag=True):
    """The device time of one launch.

    A sample is the time of a graph of `launches` launches, divided by their number. `time_us` is the
    median of `samples` of them. `spread_us` is their interquartile range: the middle half of the
    samples lie within a band this wide, and times that differ by less are a tie. `stopped_early` marks
    a kernel so slow that it was given only a few samples. `spoiled_by` says what disturbed the card meanwhile.

    In a final, `overlapped` says whether each launch could start under the last, by programmatic dependent
    launch. If ours could and a baseline's could not, `serial_us` is our time without it.
    """

    time_us: float
    spread_us: float
    samples: int
    launches: int
    stopped_early: bool = False
    spoiled_by: str | None = None
    overlapped: bool | None = None
    serial_us: float | None = None


FailureKind = Literal["wrong", "fault", "timeout", "unavailable"]


class Failure(msgspec.Struct, frozen=True, tag=True):
    """Why there is no time.

    "wrong" is a bad result or a write outside the output. "fault" is a CUDA error from loading,
    launching or running the kernel. "timeout" is a kernel that did not end. "unavailable" is a baseline
    that this machine lacks or that does not take the problem.
    """

    kind: FailureKind
    detail: str


ConditionKind = Literal["throttled", "slowed", "shared", "capped", "unwatched"]


class Condition(msgspec.Struct, frozen=True):
    """Something that held on the card while it timed, or that it could not be watched."""

    kind: ConditionKind
    detail: str

    @property
    def spoils(self) -> bool:
        """A power cap does not: a large GEMM meets it in use too."""
        return self.kind not in ("capped", "unwatched")


def notes_of(conditions: Iterable[Condition]) -> dict[str, str]:
    """A final's notes on them."""
    seen = sorted(conditions, key=lambda condition: not condition.spoils)
    notes = {
        "disturbed": "; ".join(each.detail for each in seen if each.kind != "unwatched"),
        "unwatched": "; ".join(each.detail for each in seen if each.kind == "unwatched"),
    }
    if any(each.spoils for each in seen):
        notes["disturbed"] = f"the final's times may be off: {notes['disturbed']}"
    return {key: text for key, text in notes.items() if text}


class Final(msgspec.Struct, frozen=True, tag=True):
    """One interleaved run. `timings` follows the order of the kernels; `notes` says how it was timed."""

    timings: list[Timing | Failure]
    baselines: dict[str, Timing | Failure]
    notes: dict[str, str]
    spoiled: bool = False
