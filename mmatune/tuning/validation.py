"""Finding, before any tuning, the rows of a workload that no kernel serves. They join the reading's faults.

Seeking a legal config takes milliseconds, and the error model a second, so in a long list one shape speaks for
others of its kind. One that pins or the error budget then rule out is left with no answer when its turn comes.

A list is long past 100 shapes.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from operator import attrgetter

from mmatune.config import Config
from mmatune.errors import InputError, NoAnswerError
from mmatune.isa.gpus import Gpu
from mmatune.isa.types import TYPES
from mmatune.plan import Plan
from mmatune.plan.base import bare_plan
from mmatune.plan.sources import CHUNK
from mmatune.problem import Problem
from mmatune.problem.checks import MAX_STRIDE_BYTES
from mmatune.records import Workload, WorkloadShape
from mmatune.tuning.request import LOOSEST_DEFAULT, SearchRequest, no_kernel
from mmatune.verify.accuracy import INPUTS, MAX_K, data_for
from mmatune.verify.rules import check, named
from mmatune.workload.rows import MOST_NAMED, Reading

RequestFor = Callable[[Problem], SearchRequest]

_CLEAR = 0.5  # of the error budget
_SHORT = 100  # shapes in a list, each of which is checked in full
_MOST_SUMS = 4  # of one kind in a longer list, for the error model
_PADDING = 256  # elements: more than repacking adds to a row
_OF_TYPES = named("architecture", "types")
_OF_SIZES = named("stride_size", "device_memory", "tile_count")
_STATED = attrgetter(
    "a", "b", "acc", "out", "a_layout", "b_layout", "bias", "relu", "activation", "scales", "out_scales",
    "routing_weights", "weights", "group_size", "zero_points", "global_scale", "scale_layout",
)  # fmt: skip


def validate_rows(
    workload: Workload, reading: Reading, gpu: Gpu, request_for: RequestFor, *, to_the_end: bool = False
) -> list[SearchRequest]:
    """For each shape that the rules allow, its request or that of one like it.

    Saying why one is refused takes long, so it stops when a long list has more than will be named.
    """
    is_long = len(workload.shapes) > _SHORT
    precedents = _Precedents(gpu, request_for, is_long=is_long)
    requests: list[SearchRequest] = []
    for checked, shape in enumerate(workload.shapes):
        if is_long and not to_the_end and checked - len(requests) > MOST_NAMED:
            reading.may_have_more_faults = True
            break
        try:
            requests.append(precedents.request_like(shape.problem))
        except (InputError, NoAnswerError) as error:
            reading.blame(error, *_places(shape))
    return requests


class _Precedents:
    """By kind, a request that was checked in full, and a legal config of it."""

    def __init__(self, gpu: Gpu, request_for: RequestFor, *, is_long: bool) -> None:
        self._gpu, self._request_for, self._is_long = gpu, request_for, is_long
        self._legal: dict[object, tuple[SearchRequest, Config]] = {}

    def request_like(self, problem: Problem) -> SearchRequest:
        if problem.k > MAX_K:
            raise InputError(f"K is {problem.k}; the error model handles K up to {MAX_K}")
        kind = _kind(problem)
        known = self._legal.get(kind) if self._is_long else None
        if not (known and self._fits(problem, known[1])):
            known = self._legal[kind] = self._in_full(problem)
        if known[0].inputs is not None:
            _ = data_for(problem, known[0].inputs).fingerprint
        return known[0]

    def _fits(self, problem: Problem, config: Config) -> bool:
        return _is_small(problem, self._gpu) or not check(Plan(problem, config, self._gpu), _OF_SIZES)

    def _in_full(self, problem: Problem) -> tuple[SearchRequest, Config]:
        """The types are asked first, which is quick, since a log may have thousands of rows of a wrong one."""
        if broken := check(bare_plan(problem, self._gpu, "mma", (16, 8, 16)), _OF_TYPES):
            raise no_kernel(problem, broken[0])
        request = self._request_for(problem)
        if request.legal.obstacles():
            request.feasible()
        return request, next(request.legal.walk())


def _kind(p: Problem) -> object:
    """All that bears on which configs are legal, apart from how large the problem is."""
    aligned = (
        _is_aligned(p.k if p.a_layout == "row" else p.m, p.lda, p.a),
        _is_aligned(p.n if p.b_layout == "row" else p.k, p.ldb, p.b),
        _is_aligned(p.n, p.ldd, p.out),
    )
    return (
        _STATED(p),
        aligned,
        (p.groups or 0).bit_length(),
        p.batch > 1,
        not p.beta,
        not p.gather,
        not p.m_min,
        p.scale_format and p.scale_layout == "row" and p.k % p.scale_format.atom_k,
    )


def _is_aligned(contiguous: int, leading: int | None, dtype: str) -> bool:
    return (contiguous | (leading or 0)) * TYPES[dtype].bits % (8 * CHUNK) == 0


def _is_small(p: Problem, gpu: Gpu) -> bool:
    """Whether no rule of size can refuse it, even if both inputs are repacked and have block scales."""
    m, n, k = p.m + _PADDING, p.n + _PADDING, p.k + _PADDING
    widest = max(p.lda or 0, p.ldb or 0, p.ldd or 0, m, n, k)
    a = max(m * k, (p.lda or 0) * (m if p.a_layout == "row" else k))
    b = max(k * n, (p.ldb or 0) * (k if p.b_layout == "row" else n)) * (p.groups or 1)
    d = m * max(n, p.ldd or 0) * (2 if p.beta else 1)
    most = 2 * (a + b) * TYPES[p.a].size + d * TYPES[p.out].size
    return (
        8 * widest <= MAX_STRIDE_BYTES and p.batch * (most + 4 * (m + n) * (k // 128 + 3)) <= gpu.memory_bytes
    )


def validate_error_budgets(workload: Workload, reading: Reading, requests: Sequence[SearchRequest]) -> None:
    """Error grows with K, so once a sum is well within the budget, shorter ones of its types are taken to be."""
    cleared: set[object] = set()
    tried: Counter[object] = Counter()
    pairs = zip(workload.shapes, requests, strict=True)
    for shape, request in sorted(pairs, key=lambda pair: -pair[0].problem.k):
        p = shape.problem
        kind = p.a, p.b, p.acc, p.scales, p.a_layout, p.b_layout, p.weights
        if kind in cleared or (len(requests) > _SHORT and tried[kind] == _MOST_SUMS):
            continue
        tried[kind] += 1
        with reading.at(*_places(shape)):
            unsplit = (config for config in request.space.walk(["promote_k"]) if config.split_k == 1)
            # A budget that follows cuBLAS shrinks with K as the error does, until its cap.
            cap = LOOSEST_DEFAULT if request.follows_cublas else request.error_budget
            most = min(_CLEAR * cap, request.error_budget)
            if request.inputs in (None, *INPUTS) and any(request.error(c) <= most for c in unsplit):
                cleared.add(kind)


def _places(shape: WorkloadShape) -> list[str]:
    return [use.where for use in shape.uses]
