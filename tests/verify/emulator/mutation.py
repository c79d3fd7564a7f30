"""Breaks a kernel's synchronisation and descriptors, one change at a time.

Mutants are found from the PTX text alone, so a new technique is covered without a change here.
"""

import re
from dataclasses import dataclass

from msgspec.structs import replace

from mmatune.codegen import generate
from mmatune.errors import InputError
from mmatune.launch import Launch
from mmatune.verify.emulator import emulate
from mmatune.verify.rehearsal import small_launch
from tests.kernels import plan_for

# Between them: one to three consumers, every swizzle, both majors, promotion, and reused store buffers.
KERNELS = {
    "two consumers": ("instr=64x32x16 tile=128x32x32 warps=8x1 stages=3 swizzle=64", "bf16", {}),
    "fp8, promoted": ("instr=64x16x32 tile=64x16x32 warps=4x1 stages=2 swizzle=32 promote_k=64", "e4m3", {}),
    "MN-major": (
        "instr=64x128x16 tile=64x128x16 warps=4x1 stages=2 swizzle=128",
        "f16",
        {"a_layout": "col", "b_layout": "row", "out_dtype": "f32"},
    ),
    "unswizzled": ("instr=64x16x16 tile=192x16x16 warps=12x1 stages=2 swizzle=0", "f16", {}),
}

_SYNCHRONISING = re.compile(
    r"(bar|barrier|fence|membar|mbarrier|setmaxnreg|atom|red|cp|st\.(async|release)|ld\.acquire)\b"
    r"|wgmma\.(fence|commit_group|wait_group)"
)
_INSTRUCTION = re.compile(r"\s*(?P<guard>@\S+\s+)?(?P<opcode>[a-z][\w.:]*)\s*(?P<operands>.*);")
_NAME = re.compile(
    r"cp\.async\.bulk\.\w+|mbarrier\.arrive\.expect_tx|"
    r"(mbarrier|wgmma|bar|setmaxnreg|fence|cp\.async|barrier\.cluster)\.\w+|\w+"
)

# For opcodes that match: which operand to change, and how.
_ALTERATIONS = [
    (r"mbarrier\.(try|test)_wait\.parity", 2, "other parity", "xor.b32 {new}, {old}, 1"),
    (r"mbarrier\.init", 1, "count + 1", "add.u32 {new}, {old}, 1"),
    (r"mbarrier\.init", 1, "count - 1", "sub.u32 {new}, {old}, 1"),
    (r"mbarrier\..*expect_tx", -1, "16 bytes more", "add.u32 {new}, {old}, 16"),
    (r"mbarrier\..*expect_tx", -1, "half the bytes", "shr.u32 {new}, {old}, 1"),
    (r"bar(rier)?\.(sync|arrive)", 1, "a warp fewer", "sub.u32 {new}, {old}, 32"),
    (r"bar(rier)?\.(sync|arrive)", 1, "a warp more", "add.u32 {new}, {old}, 32"),
]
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
    plan = plan_for(settings, dtype=dtype, **options)
    return generate(plan), small_launch(plan)


def mutants(ptx, launch):
    lines = ptx.splitlines()
    for at, text in enumerate(lines):
        if match := _INSTRUCTION.match(text):
            for change, new, excuse in _changes(match, ptx, launch):
                changed = "\n".join([*lines[:at], new, *lines[at + 1 :]])
                yield Mutant(_NAME.match(match["opcode"])[0], change, at + 1, changed, launch, excuse)
    for at, param in enumerate(launch.params):
        if (spec := param.tensor_map) and spec.swizzle:
            plain = replace(param, tensor_map=replace(spec, swizzle=0))
            params = (*launch.params[:at], plain, *launch.params[at + 1 :])
            unused = "no copy uses this map" if not _map_is_used(ptx, at) else None
            yield Mutant("tensor map", "no swizzle", 0, ptx, replace(launch, params=params), unused)


def _map_is_used(ptx, index):
    name = re.findall(r"\.param\b[^,()\[]*\s(\w+)\s*[\[,)]", ptx)[index]
    found = re.search(rf"mov\.b64 (\S+), {name};\s*cvta\.param\.u64 (\S+), \1;", ptx)
    return not found or bool(re.search(rf"cp\.\S+ .*\[{found[2]},", ptx))


def _changes(match, ptx, launch):
    guard, opcode = match["guard"] or "", match["opcode"]
    operands = re.findall(r"\s*(\[[^\]]*\]|\{[^}]*\}|[^,]+),?", match["operands"])

    def with_operand(index, value):
        changed = list(operands)
        changed[index] = str(value)
        return f"{guard}{opcode} {', '.join(changed)};"

    def computed(index, recipe, bits=32):
        setup = recipe.format(new="%mutant", old=operands[index])
        return f"{{ .reg .b{bits} %mutant; {setup}; {with_operand(index, '%mutant')} }}"

    if re.match(r"mbarrier\.(try|test)_wait", opcode):
        yield "deleted", f"{guard}mov.pred {operands[0]}, 1;", None
    elif _SYNCHRONISING.match(opcode):
        yield "deleted", "", _why_unneeded(opcode, ptx, launch)
    for pattern, index, change, recipe in _ALTERATIONS:
        if re.match(pattern, opcode) and index < len(operands):
            yield change, computed(index, recipe), None
    if "wait_group" in opcode:
        yield "one more group pending", with_operand(0, int(operands[0]) + 1), None
    if opcode.startswith("setmaxnreg") and int(operands[0]) <= 232:
        yield "24 registers more", with_operand(0, int(operands[0]) + 24), None
    elif opcode.startswith("setmaxnreg.inc"):
        yield "256 registers", with_operand(0, 256), None
    if opcode.startswith("wgmma.mma_async"):
        for index in (i for i in (1, 2) if not operands[i].startswith("{")):
            for name, unit in _FIELDS.items():
                recipe = f"add.u64 {{new}}, {{old}}, {unit}"
                yield (
                    f"descriptor {name} + 1",
                    computed(index, recipe, 64),
                    _why_unread(name, index, opcode, operands, launch),
                )


def _why_unneeded(opcode, ptx, launch):
    if opcode.startswith("fence.mbarrier_init") and "arrive.relaxed" not in ptx:
        return "the barrier that follows is itself a release"
    if opcode.startswith("setmaxnreg.inc"):
        return "PTX has no register limit to overrun; a spill is for ptxas to report"
    return None


def _why_unread(field, index, opcode, operands, launch):
    """Fields that the ISA's canonical layouts do not use for this operand."""
    swizzle = next(
        p.tensor_map.swizzle for p in launch.params if p.tensor_map and p.tensor_map.tensor == "ab"[index - 1]
    )
    rows = 64 if index == 1 else int(re.search(r"m64n(\d+)", opcode)[1])
    mn_major = re.search(r"\.b?f16\.b?f16$", opcode) and operands[index - 3] == "1"
    if field == "base offset" and not swizzle:
        return "an unswizzled operand has no base offset"
    if field == "LBO" and swizzle and not mn_major:
        return "a swizzled K-major operand ignores LBO"
    if field == "LBO" and swizzle and 2 * rows <= swizzle:
        return "the MN-major operand is one swizzle atom wide"
    if field == "SBO" and rows == 8 and not (mn_major and swizzle):
        return "the operand has one group of 8 rows"
    return None
