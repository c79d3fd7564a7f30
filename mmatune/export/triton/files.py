"""A shortlist of `triton.Config` arguments, as JSON and as a Python module."""

import keyword
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mmatune.errors import InputError
from mmatune.export.accuracy import ErrorBudget
from mmatune.export.files import Export
from mmatune.export.triton.layouts import TRITON_VERSION, Derived, TritonConfig
from mmatune.export.triton.mapping import Mapped
from mmatune.export.triton.shortlist import for_every_shape, shortlist
from mmatune.export.triton.summation import can_promote, promotes, summation
from mmatune.problem import Problem
from mmatune.records import Result, to_json
from mmatune.verify.accuracy import Summation

FILES = JSON_FILE, PYTHON_FILE = "triton.json", "triton_configs.py"
PROMOTION = "MAX_NUM_IMPRECISE_ACC"  # the fifth name, where one is needed and none is given
NO_PROMISE = (
    "No time is promised for a Triton kernel: its loads, main loop and grid are not ours. "
    "Let triton.autotune choose among these configs."
)
_SHARED_NOTE = (
    "A config of ALL_CONFIGS may be chosen for any shape, so there some promote more often than in CONFIGS, "
    "or are left out."
)


class Naming(NamedTuple):
    """A kernel's parameters. `imprecise_acc` is there if it takes `max_num_imprecise_acc` as one."""

    m: str
    n: str
    k: str
    group: str
    imprecise_acc: str | None = None


_LONG_NAMES = Naming("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M")
NAMINGS = {
    "vllm": _LONG_NAMES,
    "inductor": Naming("BLOCK_M", "BLOCK_N", "BLOCK_K", "GROUP_M"),
    "tutorial": _LONG_NAMES,
}
_OPTIONS = ("num_warps", "num_stages", "num_ctas")


def parse_naming(text: str) -> Naming:
    if known := NAMINGS.get(text.strip().lower()):
        return known
    names = [name.strip() for name in text.split(",")]
    usable = {n for n in names if n.isidentifier() and not keyword.iskeyword(n) and n not in _OPTIONS}
    if len(names) not in (4, 5) or len(usable) < len(names) or PROMOTION in names[:4]:
        raise InputError(
            f"unknown naming {text!r}; use {', '.join(NAMINGS)}, or your kernel's own names for M, N, K, "
            "the group and perhaps max_num_imprecise_acc, as in BM,BN,BK,GROUP,PROMOTE"
        )
    return Naming(*names)


class _Shape(NamedTuple):
    budget: ErrorBudget
    configs: list[Mapped]
    naming: Naming

    @property
    def problem(self) -> Problem:
        return self.budget.result.problem

    def summation(self, mapped: Mapped) -> Summation:
        return summation(self.problem, self.budget.gpu, mapped.config)


def triton_files(
    budgets: Sequence[ErrorBudget], naming: Naming = _LONG_NAMES, left_out: Sequence[str] = ()
) -> Export:
    """One pair of files for winners of different problems. `left_out` tells of any others."""
    lists = [shortlist(budget) for budget in budgets]
    listed = [mapped.config for each in lists for mapped in each]
    shared = for_every_shape(budgets, listed)
    # The fp8 shapes of a file are all named alike, so that one kernel takes them.
    fp8_naming, shared_naming = _carrying(naming, listed), _carrying(naming, [*listed, *shared])
    shapes = [
        _Shape(budget, each, fp8_naming if can_promote(budget.result.problem, budget.gpu.arch) else naming)
        for budget, each in zip(budgets, lists, strict=True)
    ]
    dropped = tuple(
        f"{shape.problem}, " * (len(shapes) > 1) + line
        for shape in shapes
        for line in _dropped(shape.configs)
    )
    notes = (
        NO_PROMISE,
        *_promotion_note(shared_naming, [*listed, *shared]),
        *dict.fromkeys(note for budget in budgets for note in _notes(budget.result)),
        *(_error_note(shape, is_named=len(shapes) > 1) for shape in shapes),
        *[_SHARED_NOTE] * (shared != list(dict.fromkeys(listed))),
    )
    document = {
        "format": 1,
        "triton": TRITON_VERSION,
        "notes": notes,
        "left_out": left_out,
        "shapes": [
            {
                "problem": shape.problem,
                "target": shape.budget.result.target,
                "ranked_by": _ranked_by(shape.budget.result),
                "max_error": shape.budget.result.max_error,
                "configs": [_entry(shape, mapped) for mapped in shape.configs],
            }
            for shape in shapes
        ],
        "all_configs": [{"kwargs": _kwargs(config, shared_naming), **_options(config)} for config in shared],
    }
    lines = *_module(shapes, (*notes, *left_out)), *_shared_lines(shared, shared_naming), ""
    files = {JSON_FILE: to_json(document), PYTHON_FILE: "\n".join(lines).encode()}
    return Export(files, (*left_out, *dropped), notes)


def _carrying(naming: Naming, configs: Sequence[TritonConfig]) -> Naming:
    """Triton refuses a config that has a name which the kernel lacks, so a promotion cannot be lost unseen."""
    is_needed = any(config.imprecise_acc for config in configs)
    return naming._replace(imprecise_acc=naming.imprecise_acc or PROMOTION) if is_needed else naming


def _promotion_note(naming: Naming, configs: Sequence[TritonConfig]) -> Iterator[str]:
    if any(config.imprecise_acc for config in configs):
        name = naming.imprecise_acc
        yield (
            f"The kernel must take {name}: tl.constexpr, and call tl.dot(a, b, acc, max_num_imprecise_acc={name}). "
            "The errors that are given hold only then. None means never promote."
        )


def _error_note(shape: _Shape, is_named: bool) -> str:
    worst = max(map(shape.summation, shape.configs), key=shape.budget.error)
    whose = "the least accurate config" if shape.configs[1:] else "the config"
    return shape.budget.statement(whose + f" for {shape.problem}" * is_named, worst)


def _dropped(configs: Sequence[Mapped]) -> Iterator[str]:
    ranks = defaultdict(list)
    for rank, mapped in enumerate(configs, 1):
        for change in mapped.changes:
            ranks[change].append(str(rank))
    for change, where in ranks.items():
        yield f"config{'s' * (len(where) > 1)} {', '.join(where)}: {change}"


def _ranked_by(result: Result) -> str:
    if result.consumer == "triton" and not result.measured:
        return "times predicted for a Triton kernel, by constants fitted to Triton's own timings"
    times = "measured" if result.measured else "predicted"
    before = "with these schedules" if result.consumer == "triton" else "before the changes listed"
    return f"{times} times of mmatune's own kernels, {before}"


def _notes(result: Result) -> Iterator[str]:
    problem = result.problem
    yield f"The order is that of {_ranked_by(result)}."
    if result.consumer == "triton":
        if not result.measured and "consumer" in result.notes:
            yield f"The search {result.notes['consumer']}."
    else:
        yield "A search --for triton keeps to Triton's configs, and so needs no change."
    if problem.scales == "block":
        yield "The kernel must start each step's tl.dot from zero, and add it, scaled, into an f32 total."
    if problem.a == "tf32":
        yield 'tl.dot must keep input_precision="tf32", its default.'
    if problem.acc == "f16":
        yield "tl.dot must be given an f16 accumulator and out_dtype=tl.float16."
    if not problem.epilogue.is_identity or problem.batch > 1:
        yield "Batches, scales and the epilogue are for the kernel's source: a config does not carry them."
    if any(
        size % 16 for t in "ab" for size in (problem.tensor(t).leading, problem.tensor(t).stored_shape[1])
    ):
        yield (
            "Triton widens and pipelines a load only if it knows the rows to be aligned, and of an integer "
            "argument it knows only whether 16 divides it. Where 16 does not, num_stages may do nothing."
        )


def _kwargs(config: TritonConfig, naming: Naming) -> dict[str, int | None]:
    values = config.m, config.n, config.k, config.group, config.imprecise_acc
    return {name: value for name, value in zip(naming, values, strict=True) if name}


def _options(config: TritonConfig) -> dict[str, int]:
    return dict(zip(_OPTIONS, (config.warps, config.stages, config.ctas), strict=True))


def _entry(shape: _Shape, mapped: Mapped) -> dict[str, Any]:
    derived = mapped.derived
    promotion = {"max_num_imprecise_acc": mapped.config.imprecise_acc}
    return {
        "kwargs": _kwargs(mapped.config, shape.naming),
        **_options(mapped.config),
        **(promotion if promotes(shape.problem, derived.family) else {}),
        "rel_error": shape.budget.error(shape.summation(mapped)),
        "derived": {
            "family": derived.family,
            "instr": derived.instr,
            "operands": derived.operands,
            "warps": derived.warps,
            "cluster": derived.cluster,
            "swizzle": {"a": derived.a.swizzle, "b": derived.b.swizzle},
        },
        "changed": mapped.changes,
    }


def instruction_name(derived: Derived) -> str:
    m, n, k = derived.instr
    return f"{'wgmma' if derived.family == 'wgmma' else 'mma.sync'} m{m}n{n}k{k}"


def commented(text: str, start: str) -> list[str]:
    """As comment lines, whatever characters the text holds."""
    plain = "".join(char if char.isprintable() else " " for char in text)
    return textwrap.wrap(plain, 110, initial_indent=start, subsequent_indent=f"{start}  ")


def _module(shapes: Sequence[_Shape], notes: Sequence[str]) -> Iterator[str]:
    yield f'"""Configs for triton.autotune, from mmatune. What Triton derives is given for Triton {TRITON_VERSION}."""'
    yield from ("", "import triton", "")
    for note in notes:
        yield from commented(note, "# ")
    counts = Counter(shape.problem.shape for shape in shapes)
    keys = [_key(shape.problem, counts[shape.problem.shape] > 1) for shape in shapes]

    yield from (
        "",
        "# By (M, N, K), the best first. Problems that share a shape add their descriptions to the key.",
    )
    yield "CONFIGS = {"
    for key, shape in zip(keys, shapes, strict=True):
        target = shape.budget.result.target
        yield from commented(f"{shape.problem} on {target.gpu} ({target.arch})", "    # ")
        yield f"    {key!r}: ["
        for mapped in shape.configs:
            yield from _about(shape, mapped)
            yield from _config_lines(mapped.config, shape.naming, " " * 8)
        yield "    ],"
    yield from (
        "}",
        "",
        "# For tl.dot: one value for each of the configs above.",
        "MAX_NUM_IMPRECISE_ACC = {",
    )
    for key, shape in zip(keys, shapes, strict=True):
        yield f"    {key!r}: {[mapped.config.imprecise_acc for mapped in shape.configs]!r},"
    yield "}"


def _shared_lines(configs: Sequence[TritonConfig], naming: Naming) -> Iterator[str]:
    yield from ("", "# For a kernel that serves all of the shapes. Each keeps the error budget of every one.")
    yield "ALL_CONFIGS = ["
    for config in configs:
        yield from _config_lines(config, naming, " " * 4)
    yield "]"


def _key(problem: Problem, is_shared: bool) -> tuple[object, ...]:
    return problem.m, problem.n, problem.k, *[str(problem).removeprefix(f"{problem.shape} ")] * is_shared


def _about(shape: _Shape, mapped: Mapped) -> Iterator[str]:
    derived = mapped.derived
    summary = (
        f"{instruction_name(derived)} on {derived.operands}, warps {derived.warps[0]}x{derived.warps[1]}, "
        f"swizzles of {derived.a.swizzle} B for A and {derived.b.swizzle} B for B; "
        f"the error is {shape.budget.figure(shape.summation(mapped))}"
    )
    for text in (summary, *mapped.changes):
        yield from commented(text, f"{' ' * 8}# ")


def _config_lines(config: TritonConfig, naming: Naming, indent: str) -> Iterator[str]:
    yield f"{indent}triton.Config("
    yield f"{indent}    {_kwargs(config, naming)!r},"
    yield f"{indent}    {', '.join(f'{name}={value}' for name, value in _options(config).items())},"
    yield f"{indent}),"
