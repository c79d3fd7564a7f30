"""Breaks a kernel's synchronisation and descriptors, one change at a time.

Mutants are found from the PTX text alone, so a new technique is covered without a change here.
"""

import dataclasses
import math
import re
from dataclasses import dataclass

from msgspec.structs import replace

from mmatune.arithmetic import ceil_div
from mmatune.codegen import generate
from mmatune.errors import InputError
from mmatune.launch import Launch
from mmatune.verify.emulator import emulate
from mmatune.verify.emulator_check import small_launch
from mmatune.verify.rules import check
from tests.kernels import plan_for, resized
from tests.verify.emulator.excuses import Site, why_harmless, why_map_is_harmless

_TINY = "instr=64x16x16 warps=4x1 stages=2 swizzle=32"
_SWAPPED = "instr=64x8x16 warps=8x1 stages=2 swizzle=32 swap=yes"
_BLOCKS = {"out_scales": "block"}
_TCGEN05 = "family=tcgen05 warps=4x1 stages=2 swizzle=32"
_B200 = {"gpu": "b200"}
_WARPS = "tile=32x32x32 warps=2x1"

# Between them: one to three consumers, every swizzle, both majors, reused store buffers, and each technique
# that has synchronisation of its own.
KERNELS = {
    "two consumers": ("instr=64x32x16 tile=128x32x32 warps=8x1 stages=3 swizzle=64", "bf16", {}),
    "fp8, promoted": ("instr=64x16x32 tile=64x16x32 warps=4x1 stages=2 swizzle=32 promote_k=64", "e4m3", {}),
    "MN-major": (
        "instr=64x128x16 tile=64x128x16 warps=4x1 stages=2 swizzle=128",
        "f16",
        {"a_layout": "col", "b_layout": "row", "out_dtype": "f32"},
    ),
    "unswizzled": ("instr=64x16x16 tile=192x16x16 warps=12x1 stages=2 swizzle=0", "f16", {}),
    "multicast": (f"{_TINY} tile=64x16x16 cluster=2x2", "f16", {"beta": 2}),
    "ping-pong": (f"{_TINY} tile=64x16x16 schedule=pingpong", "f16", {}),
    "split-K in a workspace": (f"{_TINY} tile=64x16x16 split_k=2", "f16", {}),
    "split-K in a cluster": (f"{_TINY} tile=128x16x16 split_k=5 reduce=cluster", "f16", {}),
    "split-K in a cluster, with pieces to spare": (
        f"{_TINY} tile=64x16x16 a_rows=16 split_k=3 reduce=cluster",
        "f16",
        {"shape": "16x256x256"},
    ),
    "scales and an addend in the ring": (
        "instr=64x8x32 tile=64x8x128 warps=4x1 stages=3 promote_k=128",
        "e4m3",
        {"scales": "block", "beta": 2},
    ),
    "stored in rounds": (f"{_TINY} tile=64x48x16 epilogue_n=16", "f16", {}),
    "stream-K": (f"{_TINY} tile=64x16x16 stream_k=yes", "f16", {}),
    "swapped": (
        "instr=64x16x16 tile=64x16x32 warps=4x1 stages=2 swizzle=64 swap=yes",
        "f16",
        {"b_layout": "row"},
    ),
    "A in registers": (f"{_TINY} tile=64x16x32 a_from=registers_ahead commit_k=16 unroll=2", "f16", {}),
    "promoted by halves": (f"{_TINY} tile=64x32x16 unroll=2 promote_k=16 overlap=halves", "f16", {}),
    "promoted from two sets": (f"{_TINY} tile=64x16x16 unroll=2 promote_k=16 overlap=double", "f16", {}),
    "maxima": (f"{_SWAPPED} tile=128x8x16", "f16", _BLOCKS),
    "maxima of a team that splits K": (f"{_SWAPPED} tile=128x8x16 split_k=2", "f16", _BLOCKS),
    "maxima in a cluster": (f"{_SWAPPED} tile=128x8x16 split_k=3 reduce=cluster", "f16", _BLOCKS),
    "mma, maxima": ("family=mma instr=16x8x16 tile=16x128x16 warps=1x2 stages=2 swizzle=32", "f16", _BLOCKS),
    "groups, gathered": (f"{_TINY} tile=64x16x16", "f16", {"groups": 4, "gather": 2}),
    "int4": (
        "instr=64x8x16 tile=64x8x64 warps=4x1 stages=2 swap=yes a_from=registers",
        "f16",
        {"weights": "int4", "group_size": 64},
    ),
    "mma": (f"family=mma instr=16x8x16 {_WARPS} stages=3 swizzle=64", "f16", {}),
    "mma, split-K": (f"family=mma instr=16x8x16 {_WARPS} stages=2 swizzle=32 split_k=2", "s8", {}),
    "wmma": (f"family=wmma instr=16x16x16 {_WARPS} stages=3 swizzle=0", "f16", {"bias": True}),
    "tcgen05": (f"{_TCGEN05} instr=64x16x16 tile=64x16x16 promote_k=32", "f16", _B200),
    "tcgen05, a pair under launch control": (
        f"{_TCGEN05} instr=256x32x16 tile=128x32x16 cluster=2x1 scheduler=launch_control",
        "f16",
        _B200,
    ),
    "tcgen05, multicast": (
        f"{_TCGEN05} instr=64x16x16 tile=64x16x16 cluster=2x2 accumulators=1",
        "f16",
        _B200,
    ),
    "tcgen05, mx scales": (f"{_TCGEN05} instr=128x16x32 tile=128x16x128", "mxfp8", _B200),
    "tma_mma, mx scales": (
        "family=tma_mma instr=16x8x32 tile=32x32x128 warps=2x1 stages=2",
        "mxfp8",
        {"gpu": "rtx5090"},
    ),
}
# These are launched programmatically.
_DEPENDENT = ("split-K in a workspace", "wmma")

_SYNCHRONISING = re.compile(
    r"(bar|barrier|fence|membar|mbarrier|setmaxnreg|atom|red|cp|st\.(async|release)|ld\.acquire)\b"
    r"|wgmma\.(fence|commit_group|wait_group)|griddepcontrol\.wait"
    r"|tcgen05\.(alloc|dealloc|commit|wait|cp)|clusterlaunchcontrol\.try_cancel"
)
_INSTRUCTION = re.compile(r"\s*(?P<guard>@\S+\s+)?(?P<opcode>[a-z][\w.:]*)\s*(?P<operands>.*);")
_NAME = re.compile(
    r"cp\.async\.bulk\.\w+|cp\.async(?=\.c[ag]\.)|bar\.warp\.sync|mbarrier\.arrive\.expect_tx|"
    r"tcgen05\.[\w:]+|(mbarrier|wgmma|bar|setmaxnreg|fence|cp\.async|barrier\.cluster|griddepcontrol)\.\w+|\w+"
)

_INSTRUCTION_BITS = {"A's type": 7, "A negated": 13, "B transposed": 16, "another N": 18, "another M": 27}
# For opcodes that match: which operand to change, and how.
_ALTERATIONS = [
    (r"mbarrier\.(try|test)_wait\.parity", 2, "other parity", "xor.b32 {new}, {old}, 1"),
    (r"mbarrier\.init", 1, "count + 1", "add.u32 {new}, {old}, 1"),
    (r"mbarrier\.init", 1, "count - 1", "sub.u32 {new}, {old}, 1"),
    (r"mbarrier\..*expect_tx", -1, "16 bytes more", "add.u32 {new}, {old}, 16"),
    (r"mbarrier\..*expect_tx", -1, "half the bytes", "shr.u32 {new}, {old}, 1"),
    (r"bar(rier)?\.(sync|arrive)", 1, "a warp fewer", "sub.u32 {new}, {old}, 32"),
    (r"bar(rier)?\.(sync|arrive)", 1, "a warp more", "add.u32 {new}, {old}, 32"),
    (r"bar(rier)?\.red", 2, "a warp fewer", "sub.u32 {new}, {old}, 32"),
    (r"bar(rier)?\.red", 2, "a warp more", "add.u32 {new}, {old}, 32"),
    (r"atom\..*inc", 2, "wraps one later", "add.u32 {new}, {old}, 1"),
    (r"tcgen05\.alloc", 1, "half the columns", "shr.u32 {new}, {old}, 1"),
    (r"tcgen05\.dealloc", 0, "a base of 0", "mov.u32 {new}, 0"),
    *(
        (r"tcgen05\.mma", 3, change, f"xor.b32 {{new}}, {{old}}, {1 << bit}")
        for change, bit in _INSTRUCTION_BITS.items()
    ),
    (r"mapa", 2, "the CTA's own rank", "mov.u32 {new}, %cluster_ctarank"),
    (r"mapa", 2, "the neighbouring rank", "xor.b32 {new}, {old}, 1"),
]
_MASKS = {
    "one receiver fewer": "sub.u16 {new}, {old}, 1; and.b16 {new}, {new}, {old}",
    "the other CTAs receive": "xor.b16 {new}, {old}, EVERYONE",
    "every CTA receives": "mov.b16 {new}, EVERYONE",
}
# Modifiers, and weaker ones to put in their place.
_WEAKENINGS = [
    (".acq_rel.", "no acquire", ".release."),
    (".acq_rel.", "no release", ".acquire."),
    (".gpu.", "CTA scope", ".cta."),
    (".release.cluster.", "CTA scope", ".release.cta."),
    (".release.cluster.", "no release", ".relaxed.cluster."),
    (".acquire.cluster.", "CTA scope", ".acquire.cta."),
    (".acquire.cluster.", "no acquire", ".relaxed.cluster."),
]
_GIVING_UP = (
    "{{ .reg .b32 %tries; .reg .pred %more; mov.u32 %tries, 0; again: {test} add.u32 %tries, %tries, 1;"
    "setp.lt.and.u32 %more, %tries, 1000000, !{result}; @%more bra again; mov.pred {result}, 1; }}"
)
_BY_NUMBER = "{atom} {guard}mov.u32 {old}, %ctaid.x; {guard}min.u32 {old}, {old}, {last};"
_LANE_0 = "{elect} setp.eq.and.u32 {elected}, %laneid, 0, {elected};"
_THREAD_0 = "{{ .reg .pred %first; setp.eq.u32 %first, %tid.x, 0; @%first {} }}"
_FIELDS = {"start": 1, "LBO": 1 << 16, "SBO": 1 << 32, "base offset": 1 << 49, "swizzle": 1 << 62}


@dataclass(frozen=True)
class Mutant:
    instruction: str
    change: str
    line: int
    ptx: str
    launch: Launch
    excuse: str | None = None  # why it would be harmless, decided before it is run

    def verdict(self):
        """The kind of the first fault, "wrong result", or None if it passes."""
        try:
            run = emulate(self.ptx, self.launch, strict=True)
        except InputError as error:
            if self.line:
                raise AssertionError(f"a mutant must be valid PTX: {error}") from None
            return "refused"
        return None if run.ok else run.faults[0].kind if run.faults else "wrong result"


def kernel(name):
    settings, dtype, options = KERNELS[name]
    plan = dataclasses.replace(plan_for(settings, dtype=dtype, **options), pdl=name in _DEPENDENT)
    assert check(plan) == []
    launch = small_launch(plan)
    if plan.ring_holds_output and plan.config.stages > 2:
        # The copies that run ahead of K's end must land in the first stage, which the epilogue takes over.
        problem = launch.problem
        steps = (2 - ceil_div(problem.k, plan.config.tile[2])) % plan.config.stages
        launch = resized(plan, problem.m, problem.n, problem.k + steps * plan.config.tile[2]).launch(1)
    if name == "maxima":  # a longer K would wrap the ring, which orders the warps by itself
        launch = resized(plan, launch.problem.m, launch.problem.n, 2 * plan.config.tile[2]).launch(1)
    if plan.problem.groups:  # with more than one warp of them, the table passes between warps
        routed = replace(launch.problem, groups=34, routing="0," * 30 + launch.problem.routing)
        launch = dataclasses.replace(plan, problem=routed).launch(1)
    return generate(plan), launch


def mutants(ptx, launch):
    lines = ptx.splitlines()
    for at, text in enumerate(lines):
        if match := _INSTRUCTION.match(text):
            for change, new in _changes(match, launch):
                changed = "\n".join([*lines[:at], new, *lines[at + 1 :]])
                excuse = why_harmless(change, Site(lines, at, match["opcode"], _operands(match), launch))
                yield Mutant(_NAME.match(match["opcode"])[0], change, at + 1, changed, launch, excuse)
    for at, param in enumerate(launch.params):
        if (spec := param.tensor_map) and spec.swizzle:
            plain = replace(param, tensor_map=replace(spec, swizzle=0))
            params = (*launch.params[:at], plain, *launch.params[at + 1 :])
            unused = why_map_is_harmless(ptx, at)
            yield Mutant("tensor map", "no swizzle", 0, ptx, replace(launch, params=params), unused)


def _operands(match):
    return re.findall(r"\s*(\[[^\]]*\]|\{[^}]*\}|[^,]+),?", match["operands"])


def _changes(match, launch):
    """Each change's name, and the text that takes the instruction's place."""
    guard, opcode, operands = match["guard"] or "", match["opcode"], _operands(match)

    def with_operand(index, value):
        changed = list(operands)
        changed[index] = str(value)
        return f"{guard}{opcode} {', '.join(changed)};"

    def computed(index, recipe, bits=32):
        setup = recipe.format(new="%mutant", old=operands[index])
        return f"{{ .reg .b{bits} %mutant; {setup}; {with_operand(index, '%mutant')} }}"

    if re.match(r"mbarrier\.(try|test)_wait", opcode):
        yield "deleted", f"{guard}mov.pred {operands[0]}, 1;"
        yield "result ignored", f"{match.string} mov.pred {operands[0]}, 1;"
        yield "a million tries", _GIVING_UP.format(test=match.string, result=operands[0])
    elif opcode.startswith("bar.red"):
        yield "deleted", f"{guard}mov.pred {operands[0]}, {operands[-1]};"
    elif _SYNCHRONISING.match(opcode):
        yield "deleted", ""
    if opcode.startswith("atom") and ".inc." in opcode:
        yield (
            "the highest CTA is last",
            _BY_NUMBER.format(atom=match.string, guard=guard, old=operands[0], last=operands[2]),
        )
    if opcode.startswith("elect"):
        yield "only if it is lane 0", _LANE_0.format(elect=match.string, elected=operands[0].split("|")[1])
    if launch.programmatic and opcode.startswith("ld.global"):
        yield "non-coherent", re.sub(r"ld\.global(\.cg)?", r"\g<0>.nc", match.string)
    if opcode == "griddepcontrol.wait":
        yield "only in thread 0", _THREAD_0.format(match.string)
    for pattern, index, change, recipe in _ALTERATIONS:
        if re.match(pattern, opcode) and index < len(operands):
            yield change, computed(index, recipe)
    for strong, change, weak in _WEAKENINGS:
        if strong in opcode:
            yield change, match.string.replace(strong, weak)
    for change, recipe in _MASKS.items() if "multicast::cluster." in f"{opcode}." else ():
        yield (
            change,
            computed(
                1 if "commit" in opcode else 3,
                recipe.replace("EVERYONE", str(2 ** math.prod(launch.cluster) - 1)),
                16,
            ),
        )
    if "wait_group" in opcode:
        yield "one more group pending", with_operand(0, int(operands[0]) + 1)
    if opcode.startswith("setmaxnreg") and int(operands[0]) <= 232:
        yield "24 registers more", with_operand(0, int(operands[0]) + 24)
    elif opcode.startswith("setmaxnreg.inc"):
        yield "256 registers", with_operand(0, 256)
    if re.match(r"tcgen05\.(ld|st)\.", opcode):
        at = next(i for i, operand in enumerate(operands) if operand.startswith("["))
        yield "the next quarter's lanes", with_operand(at, f"{operands[at][:-1]} + {32 << 16}]")
    if re.match(r"wgmma\.mma_async|tcgen05\.mma", opcode):
        for index in (i for i in (1, 2) if not operands[i].startswith(("{", "["))):
            for name, unit in _FIELDS.items():
                recipe = f"add.u64 {{new}}, {{old}}, {unit}"
                yield f"{'AB'[index - 1]}'s {name} + 1", computed(index, recipe, 64)
