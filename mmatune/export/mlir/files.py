"""A winner for MLIR: TritonGPU's layout attributes, and its instruction in an upstream dialect.

They are two files, since mlir-opt does not know TritonGPU and Triton does not know `nvgpu`.
"""

from collections.abc import Iterable
from typing import NamedTuple

from mmatune.errors import NoAnswerError
from mmatune.export.accuracy import INTERVALS, ErrorBudget
from mmatune.export.files import Export
from mmatune.export.mlir.ops import ELEMENTS, MLIR_VERSION, Operation, operation
from mmatune.export.triton.files import commented
from mmatune.export.triton.layouts import TRITON_VERSION, refusal
from mmatune.export.triton.mapping import Mapped
from mmatune.export.triton.shortlist import shortlist
from mmatune.export.triton.summation import summation
from mmatune.isa.instructions import WARP, arch_version
from mmatune.problem import SCALE_BLOCK
from mmatune.records import Result
from mmatune.verify.accuracy import Summation

FILES = LAYOUTS_FILE, INSTRUCTION_FILE = "layouts.ttgir", "instruction.mlir"
_NO_PROMISE = (
    "No time is promised for a kernel that is built from these: they hold only part of our schedule."
)
_ONE_INSTRUCTION = (
    "it is one instruction, so the tile, warps, swizzle, stages and every other knob are dropped"
)


class _Part(NamedTuple):
    title: str
    lost: tuple[str, ...]
    notes: tuple[str, ...] = ()
    text: str = ""


def mlir_files(budget: ErrorBudget) -> Export:
    """A part that its dialects cannot express is a file of comments that say why, so no older one stays."""
    result = budget.result
    layouts, op = _layouts_part(budget), _instruction_part(budget)
    if isinstance(layouts, str) and isinstance(op, str):
        raise NoAnswerError(f"MLIR cannot express {result.problem}: {op}, and {layouts}")
    parts = {
        name: _Part(title, (f"it is empty: {part}",)) if isinstance(part, str) else part
        for name, title, part in (
            (LAYOUTS_FILE, "No layouts.", layouts),
            (INSTRUCTION_FILE, "No operation.", op),
        )
    }
    target = result.target
    origin = f"From mmatune's winner for {result.problem} on {target.gpu} ({target.arch}): {result.config}"

    def text(part: _Part) -> str:
        changes = "Dropped or changed:", *(f"- {line}" for line in part.lost)
        return f"{_comments((part.title, origin, _NO_PROMISE, *part.notes, *changes))}\n{part.text}"

    return Export(
        {name: text(part).encode() for name, part in parts.items()},
        tuple(f"{name}: {line}" for name, part in parts.items() for line in part.lost),
        (_NO_PROMISE, *(f"{name}: {note}" for name, part in parts.items() for note in part.notes)),
    )


def _layouts_part(budget: ErrorBudget) -> _Part | str:
    """Or why there is none."""
    result = budget.result
    if reason := refusal(result.problem, result.target.arch):
        return reason
    try:
        mapped = shortlist(budget)[0]
    except NoAnswerError as error:
        return str(error)
    note = budget.statement("a loop over this step", summation(result.problem, budget.gpu, mapped.config))
    lost = (*mapped.changes, "the stages and the tile order have no attribute")
    scaled = ["The loop must start each step from zero, and add it, scaled, into an f32 total."]
    notes = *scaled * (result.problem.scales == "block"), note
    return _Part(_triton_title(mapped), lost, notes, _layouts(result, mapped))


def _instruction_part(budget: ErrorBudget) -> _Part | str:
    """Or why there is none. The loop is its user's to write, so a note says how that has to sum K."""
    result = budget.result
    op = operation(result.problem, result.target.arch, result.config)
    if isinstance(op, str):
        return op
    ways = _ways_to_sum(budget, op)
    if (way := next(filter(budget.keeps, ways), None)) is None:
        return str(budget.refusal(op.name, min(ways, key=budget.error), "promotion is not enough"))
    total = "f64" if way.acc == "f64" else "f32"
    steps = [
        *[f"sum each {way.split_length} elements of K apart"] * bool(way.split_length),
        *[
            f"add the accumulator into a separate {total} total, and zero it, every {way.promote_k} elements of K"
        ]
        * bool(way.promote_k),
    ]
    how = [f"The loop around it must {', and '.join(steps)}."] * bool(steps)
    note = budget.statement("such a loop" if steps else "one chain of it over all of K", way)
    return _Part(
        f"{op.name}, for MLIR {MLIR_VERSION}.", (*op.changes, _ONE_INSTRUCTION), (*how, note), op.function
    )


def _ways_to_sum(budget: ErrorBudget, op: Operation) -> list[Summation]:
    """The simplest first: one chain, then promotions, then the winner's own with its splits."""
    problem, tuned = budget.result.problem, budget.tuned
    longest = SCALE_BLOCK if problem.scales == "block" else problem.k
    intervals = [each for each in (None, tuned.promote_k, *INTERVALS) if (each or problem.k) <= longest]
    ways = [*((each, None) for each in intervals), (tuned.promote_k, tuned.split_length)]
    return [Summation.by(problem, budget.gpu, op.family, op.depth, *way) for way in ways]


def _comments(texts: Iterable[str]) -> str:
    return "".join(f"{line}\n" for text in texts for line in commented(text, "// "))


def _triton_title(mapped: Mapped) -> str:
    config = mapped.config
    return (
        f"The layouts that Triton {TRITON_VERSION} gives a block of {config.m}x{config.n}x{config.k} with "
        f"num_warps={config.warps} and num_ctas={config.ctas}. Their syntax changes between its releases."
    )


def _layouts(result: Result, mapped: Mapped) -> str:
    """The function puts each attribute on its tensor, so that Triton's verifier sees them together."""
    problem, config, derived = result.problem, mapped.config, mapped.derived
    module = (
        f'"ttg.num-ctas" = {config.ctas} : i32, "ttg.num-warps" = {config.warps} : i32, '
        f'ttg.target = "cuda:{arch_version(result.target.arch)}", "ttg.threads-per-warp" = {WARP} : i32'
    )
    a = f"!ttg.memdesc<{config.m}x{config.k}x{ELEMENTS[derived.a.dtype]}, #shared_a, #smem>"
    b = f"!ttg.memdesc<{config.k}x{config.n}x{ELEMENTS[derived.b.dtype]}, #shared_b, #smem>"
    c = f"tensor<{config.m}x{config.n}x{ELEMENTS[problem.acc]}, #mma>"
    function = f"(\n    {a},\n    {b},\n    {c}\n  ) -> {c}"
    if config.imprecise_acc:  # which is an attribute of the product, so the function needs a body
        function = f"""(
    %a: {a},
    %b: {b},
    %c: {c}
  ) -> {c} {{
    %d = ttng.warp_group_dot %a, %b, %c {{maxNumImpreciseAcc = {config.imprecise_acc} : i32}}
      : {a} * {b} -> {c}
    tt.return %d : {c}
  }}"""
    return f"""\
#mma = {derived.accumulator}
#shared_a = {derived.a.attribute}
#shared_b = {derived.b.attribute}
#smem = #ttg.shared_memory

module attributes {{{module}}} {{
  tt.func private @step{function}
}}
"""
