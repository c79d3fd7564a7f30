"""What a search is asked and what it finds. These declarations are also the JSON and its schema."""

import sys
from bisect import bisect_left
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from mmatune.config import Config
from mmatune.options import DEFAULT_SAMPLER
from mmatune.problem import Problem

Status = Literal["ok", "illegal", "failed", "duplicate"]

OVERFLOW = sys.float_info.max  # the error of sums that overflow, since JSON has no infinity


class Target(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a search was for. `device` and `driver` are null unless a card was used."""

    gpu: str
    arch: str
    ptxas: str
    device: str | None = None
    driver: str | None = None


class SearchKey(msgspec.Struct, frozen=True):
    """What makes one search differ from another. Asking the same again resumes it.

    `generator` is a digest of the code that makes the kernels, and of the model that predicts their times.
    `inputs` names a distribution, or has the digests of the user's files. `method` is a digest of what a
    measurement depends on beside the kernel and the driver: the card's limits, and the way of timing.
    `sampler` is a name, or an Optuna sampler's class with a digest of its settings. `summation` is the order to
    which a batch-invariant search keeps.
    """

    problem: Problem
    target: Target
    measured: bool
    generator: str
    pdl: bool
    pins: str
    max_error: float
    inputs: str | None
    seed: int
    method: str = ""
    sampler: str = DEFAULT_SAMPLER
    summation: str | None = None


class Trial(msgspec.Struct, frozen=True):
    """One proposal: illegal if it broke a rule, failed if ptxas, the emulator or the card refused it.

    Only a trial that is ok has a time: measured or predicted, as its search is. `reused` marks a
    result that came from another search of the same problem on the same target. `binary` is a digest of
    the cubin and its launch; a trial is a duplicate if an earlier one had the same. The `detail` of a
    trial that is ok says what disturbed the card while it was timed. A range's trials each have their M, in `at_m`.
    """

    config: Config
    status: Status
    reason: str | None = None
    detail: str | None = None
    time_us: float | None = None
    spread_us: float | None = None
    predicted_us: float | None = None
    rel_error: float | None = None
    registers: int | None = None
    spill_bytes: int | None = None
    reused: bool = False
    binary: str | None = None
    at_m: int | None = None

    @property
    def counts(self) -> bool:
        """Whether it used some of the trial budget."""
        return self.status in ("ok", "failed")


class Counts(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`new` and `reused` together are the trials of the budget."""

    new: Annotated[int, Meta(description="trials that this run evaluated")]
    reused: Annotated[int, Meta(description="trials that were already in the database")]
    rejected: Annotated[
        int, Meta(description="proposals that broke a rule or repeated a binary; they use no budget")
    ]
    failed: Annotated[int, Meta(description="trials that ptxas, the emulator or the card refused")]


class Leader(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A finalist. Its time is measured or predicted, as the result's is."""

    config: Config
    time_us: float
    spread_us: Annotated[float | None, Meta(description="interquartile range; null for a prediction")]
    tflops: Annotated[float, Meta(description="10^12 operations a second, over the whole batch")]
    peak_share: Annotated[
        float, Meta(description="of the card's quoted dense peak; with a note `peak`, of an estimate")
    ]
    rel_error: float
    registers: int | None
    shared_bytes: int
    bound: Annotated[str, Meta(description="what limits the config, in the cost model's view")]
    explanation: Annotated[str, Meta(description="that limit, with the cost model's numbers")]
    tied: Annotated[bool, Meta(description="not to be told from the fastest, as another leader is too")]


class FrontPoint(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A config that is the fastest found for its error. It may be beyond the budget."""

    config: Config
    time_us: float
    rel_error: float
    measured: Annotated[bool, Meta(description="false if the time is the cost model's")]


class Baseline(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A peer that was timed in the same run as the leaders, or the reason why it was not."""

    name: str
    time_us: float | None = None
    spread_us: float | None = None
    ratio: Annotated[
        float | None, Meta(description="its time over the winner's: above 1, ours is faster")
    ] = None
    detail: str | None = None
    pdl: Annotated[
        bool | None, Meta(description="whether its launches overlapped, by programmatic dependent launch")
    ] = None
    against_us: Annotated[
        float | None,
        Meta(description="if only the winner's launches overlapped: its time without, which the ratio uses"),
    ] = None


class Refusal(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Configs that were turned down for one reason."""

    reason: str
    count: int
    example: str


class SummationOrder(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How each output is summed along K. For one layer on one architecture, equal orders give equal bits.

    Runs of `run_k` are each summed from zero, and added one by one. With `group_k`, that gives a sum for each
    group of runs, and those are added one by one. A null `run_k` is all of K.
    """

    instruction: Annotated[
        str, Meta(description="whose arithmetic sums a run: any, if all agree, or exact for integers")
    ]
    run_k: int | None = None
    group_k: int | None = None

    def __str__(self) -> str:
        if self.instruction == "exact":
            return "exact sums"
        runs = f"runs of {self.run_k}" if self.run_k else "one run over K"
        groups = f" in groups of {self.group_k}" if self.group_k else ""
        return runs + groups + ("" if self.instruction == "any" else f", by {self.instruction}")


class Span(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Every M from `first` to `last` goes to the bucket of that index. A bucket may have several spans."""

    first: int
    last: int
    bucket: int


def bucket_at(spans: Sequence[Span], m: int) -> int:
    """For an M that the spans hold."""
    return spans[bisect_left(spans, m, key=lambda span: span.last)].bucket


class CurvePoint(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A range's time at one M, from the cost model. After a search on a card, that is scaled to the measurements."""

    m: int
    time_us: float
    best_us: Annotated[float, Meta(description="of the best config for this M that the search came across")]
    roofline_us: Annotated[float, Meta(description="from the card's quoted peaks")]


class Invariance(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A row's bits do not depend on M, on its place or on the other rows."""

    order: SummationOrder
    proof: Annotated[str, Meta(description="where the kernels' bits were compared, and on what")]
    cost: Annotated[
        float, Meta(description="the predicted time over the best with any order: a geometric mean over M")
    ]


class Result(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The winner for one problem. A range has one for each of its `buckets`, and its own fields are its last M's."""

    problem: Problem
    target: Target
    config: Config
    measured: Annotated[
        bool, Meta(description="true if times come from a card, false if from the cost model")
    ]
    time_us: float
    rel_error: Annotated[
        float,
        Meta(
            description="Frobenius error against float64, before the output's cast, from the bit-exact model"
        ),
    ]
    checked_on: Annotated[
        Literal["emulator", "gpu"],
        Meta(description="where the result was checked; gpu means the emulator too"),
    ]
    trials: Counts
    leaders: Annotated[tuple[Leader, ...], Meta(description="the winner, then the other finalists")] = ()
    baselines: tuple[Baseline, ...] = ()
    refusals: tuple[Refusal, ...] = ()
    notes: Annotated[dict[str, str], Meta(description="how the result was obtained, for people")] = {}
    max_error: Annotated[float | None, Meta(description="the error budget, if there was one")] = None
    front: Annotated[
        tuple[FrontPoint, ...],
        Meta(description="time against error, the most accurate first, with the winner"),
    ] = ()
    consumer: Annotated[str | None, Meta(description="the compiler to whose configs the search kept")] = None
    pdl: Annotated[
        bool | None,
        Meta(description="whether the winner's launches overlap, by programmatic dependent launch"),
    ] = None
    disturbed: Annotated[
        Literal["trials", "final"] | None,
        Meta(description="the latest stage whose times the card may have spoiled"),
    ] = None
    depends_on: Annotated[
        str | None, Meta(description="a digest of what would make a search choose again")
    ] = None
    buckets: Annotated[
        tuple["Result", ...],
        Meta(description="of a range: its kernels, each with its time at its own last M"),
    ] = ()
    spans: Annotated[tuple[Span, ...], Meta(description="of a range: the bucket for each M, in order")] = ()
    curve: Annotated[tuple[CurvePoint, ...], Meta(description="of a range: time against M")] = ()
    invariance: Annotated[Invariance | None, Meta(description="with --batch-invariant")] = None

    def __post_init__(self) -> None:
        """An earlier release's result has no `depends_on`, and tells of a disturbance only in words."""
        note = "" if self.depends_on else self.notes.get("disturbed", "")
        stage = "final" if "may be off" in note else "trials" if " of the trials, " in note else None
        msgspec.structs.force_setattr(self, "disturbed", self.disturbed or stage)

    @property
    def ends(self) -> tuple["Result", ...]:
        """Of a range, the buckets that are timed at the least and the greatest M. They may be one."""
        by_m = sorted(self.buckets, key=lambda bucket: bucket.problem.m)
        return (*by_m[:1], *by_m[1:][-1:])


class Roofline(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A winner's rates beside the card's quoted peaks. Bytes are one pass over the tensors, as they are stored."""

    bound: Annotated[Literal["memory", "compute"], Meta(description="the peak that allows the longer time")]
    share: Annotated[float, Meta(description="of that peak")]
    tflops: float
    peak_tflops: float
    gb_per_s: float
    peak_gb_per_s: float


class Use(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One place where a workload runs a problem."""

    name: str
    count: Annotated[int, Meta(description="how many times it runs in one pass")]
    tokens: Annotated[int | None, Meta(description="the pass: a value of --tokens, or null")]
    where: Annotated[str, Meta(description="the file and line, or the argument, that it came from")]


class WorkloadShape(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One distinct problem of a workload. The fields from `search` on are null until it has a winner."""

    problem: Problem
    uses: tuple[Use, ...]
    trials: Annotated[int | None, Meta(description="its part of the budget of trials")] = None
    seconds: Annotated[float | None, Meta(description="its part of the budget of time")] = None
    failure: Annotated[str | None, Meta(description="why its search ended with no answer")] = None
    search: Annotated[int | None, Meta(description="its row of the searches table")] = None
    config: Config | None = None
    time_us: Annotated[float | None, Meta(description="of one call")] = None
    cublas_us: Annotated[float | None, Meta(description="of one call, if it was measured")] = None
    disturbed: Annotated[str | None, Meta(description="what may have spoiled its times on the card")] = None
    consumer_note: Annotated[
        str | None, Meta(description="with a consumer, whose kernel the time is for")
    ] = None
    buckets: Annotated[int | None, Meta(description="of a range, whose times here are its last M's")] = None
    invariance: Invariance | None = None
    rel_error: float | None = None
    roofline: Roofline | None = None
    small_m_roofline: Annotated[
        Roofline | None, Meta(description="of a range's bucket that is timed at the least M")
    ] = None

    @property
    def name(self) -> str:
        return ", ".join(dict.fromkeys(use.name for use in self.uses if use.name))

    def count(self, tokens: int | None) -> int:
        """How many times it runs in that pass."""
        return sum(use.count for use in self.uses if use.tokens == tokens)


class Total(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One pass over a workload: the sum of count times time, over the shapes that have a winner."""

    tokens: int | None
    shapes: int
    finished: Annotated[int, Meta(description="the shapes that have a winner")]
    time_us: float
    compared: Annotated[int, Meta(description="the shapes that were measured beside cuBLAS")]
    cublas_us: Annotated[float | None, Meta(description="cuBLAS's sum over the compared shapes")]
    ratio: Annotated[
        float | None, Meta(description="that sum over ours for the same shapes: above 1, ours is faster")
    ]


class Workload(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What `--shapes` read, with each shape's winner. `notes` says what was assumed in reading it."""

    source: str
    shapes: tuple[WorkloadShape, ...]
    notes: tuple[str, ...] = ()
    gpu: str | None = None
    measured: Annotated[
        bool, Meta(description="true if times come from a card, false if from the cost model")
    ] = False
    totals: tuple[Total, ...] = ()
    consumer: Annotated[str | None, Meta(description="the compiler to whose configs the searches kept")] = (
        None
    )

    @property
    def passes(self) -> list[int | None]:
        return list(dict.fromkeys(use.tokens for shape in self.shapes for use in shape.uses))


class Unfinished(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A search that this run left with no winner. Its best trial has not had a winner's checks."""

    problem: Problem
    state: Literal["interrupted", "failed", "waiting"]
    detail: str | None = None
    trials: int = 0
    unchecked_best: Trial | None = None
    measured: Annotated[bool, Meta(description="false if the best trial's time is the cost model's")] = False


class Results(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The contents of `best.json`, and the output of `mmatune search --json`."""

    format: Literal[1]
    results: tuple[Result, ...]
    workload: Annotated[Workload | None, Meta(description="only with --shapes")] = None
    unfinished: Annotated[
        tuple[Unfinished, ...], Meta(description="only after Ctrl-C, or if a shape has no answer")
    ] = ()
    sha256: Annotated[
        dict[str, str],
        Meta(
            description="in a bundle, each file's digest; best.json's is of its problem and config, self of all"
        ),
    ] = {}


class Dispatch(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The contents of `dispatch.json`: which bundle of a range's export serves each M."""

    format: Literal[1]
    problem: Problem
    measured: Annotated[bool, Meta(description="false if the buckets were chosen by the cost model")]
    buckets: Annotated[tuple[str, ...], Meta(description="the folders of their bundles")]
    spans: tuple[Span, ...]
    invariance: Invariance | None = None
    sha256: Annotated[dict[str, str], Meta(description="by folder, a digest of its bundle's digests")] = {}


class Manifest(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The contents of `manifest.json`, which `export --all` writes."""

    format: Literal[1]
    layers: Annotated[dict[str, str], Meta(description="each layer's name, and its folder")]
    sha256: dict[str, str] = {}


class Rejection(msgspec.Struct, frozen=True):
    """A broken rule, with its numbers."""

    rule: str
    detail: str

    def __str__(self) -> str:
        return f"{self.rule}: {self.detail}"


class Verdict(msgspec.Struct, frozen=True):
    """The answer of `mmatune verify`. `config` is null if the rules left nothing to assemble."""

    legal: bool
    config: Config | None
    broken: tuple[Rejection, ...]
    nearest: Config | None
    threads: int | None = None
    shared_bytes: int | None = None
    registers: int | None = None
    rel_error: float | None = None
    detours: tuple[str, ...] = ()


class ErrorRow(msgspec.Struct, frozen=True):
    """The error of one family, at one promote_k, on one kind of data."""

    family: str
    promote_k: int | None
    inputs: str
    rel_error: float


class ErrorTable(msgspec.Struct, frozen=True):
    """The answer of `mmatune accuracy`. `note` says what the errors were worked out on."""

    problem: Problem
    gpu: str
    arch: str
    pins: str
    note: str
    rows: tuple[ErrorRow, ...]


def to_json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n"
