"""The main loop of a kernel, found in nvdisasm's text and counted. The counts are static, not timings."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from mmatune.errors import ToolError

_LINE = re.compile(
    r"^\s*(?:(?P<label>[\w.$]+):|/\*[0-9a-f]{4,}\*/\s+(?P<guard>@\S+\s+)?(?P<opcode>[\w.]+)(?P<operands>[^;\n]*);)",
    re.MULTILINE,
)
_PRODUCT = re.compile(r"[HIDQ]G?MMA\b")
_TARGET = re.compile(r"`\(([\w.$]+)\)")


@dataclass(frozen=True)
class MainLoop:
    """One trip of one warp round the loop, when no barrier makes it spin.

    In a kernel of mma or wmma, `wgmmas` counts its HMMA, IMMA, DMMA or QMMA, and nothing drains.
    """

    instructions: int
    wgmmas: int
    waits: int  # for groups of wgmmas
    drains: int  # the waits that leave no group in flight
    stalled: int  # instructions from a drain to the next wgmma, other than float adds
    barriers: int  # waits on an mbarrier or a CTA barrier
    float_adds: int  # fused with a multiply or not
    shared_loads: int
    spills: int  # loads and stores of local memory


@dataclass(frozen=True)
class _Instruction:
    opcode: str
    operands: str
    guarded: bool

    def is_any(self, *opcodes: str) -> bool:
        return f"{self.opcode}.".startswith(tuple(f"{opcode}." for opcode in opcodes))

    @property
    def is_product(self) -> bool:
        # ptxas closes an empty group with a wgmma that writes no register.
        return bool(_PRODUCT.match(self.opcode)) and not self.operands.startswith("RZ")

    @property
    def is_drain(self) -> bool:
        return self.is_any("WARPGROUP.DEPBAR") and self.operands.endswith(" 0x0")

    @property
    def falls_through(self) -> bool:
        # A branch may also take its condition as an operand, before its target.
        return self.guarded or "," in self.operands or not self.is_any("BRA", "EXIT", "RET")


def main_loop(sass: str) -> MainLoop:
    """Of the innermost loops that use the tensor cores, the one that does so most: a body, not its tail."""
    code, labels = _parse(sass)
    products = {index for index, instruction in enumerate(code) if instruction.is_product}
    loops = [loop for loop in _loops(code, labels) if loop & products]
    innermost = [loop for loop in loops if not any(other < loop for other in loops)]
    if not innermost:
        raise ToolError(f"no loop issues a wgmma or an mma in these {len(code)} instructions of SASS")
    body = [code[index] for index in sorted(max(innermost, key=lambda loop: len(loop & products)))]

    def count(*opcodes: str) -> int:
        return sum(instruction.is_any(*opcodes) for instruction in body)

    return MainLoop(
        instructions=len(body),
        wgmmas=sum(instruction.is_product for instruction in body),
        waits=count("WARPGROUP.DEPBAR"),
        drains=sum(instruction.is_drain for instruction in body),
        stalled=_stalled(body),
        barriers=count("SYNCS.PHASECHK", "BAR.SYNC"),
        float_adds=count("FADD", "FFMA", "DADD"),
        shared_loads=count("LDS", "LDSM"),
        spills=count("LDL", "STL"),
    )


def _parse(sass: str) -> tuple[list[_Instruction], dict[str, int]]:
    code: list[_Instruction] = []
    labels = {}
    for line in _LINE.finditer(sass):
        if line["label"]:
            labels[line["label"]] = len(code)
        else:
            code.append(_Instruction(line["opcode"], line["operands"].strip(), bool(line["guard"])))
    return code, labels


def _loops(code: list[_Instruction], labels: dict[str, int]) -> list[set[int]]:
    """The instructions of each loop.

    ptxas moves a barrier's spin to the end of the kernel and branches back from there, so a backward
    branch closes a loop only if there is no way to it but through its target.
    """
    edges = [(index, index + 1) for index, instruction in enumerate(code) if instruction.falls_through]
    for index, instruction in enumerate(code):
        target = _TARGET.search(instruction.operands)
        if instruction.is_any("BRA") and target and target[1] in labels:
            edges.append((index, labels[target[1]]))
    after: dict[int, list[int]] = defaultdict(list)
    before: dict[int, list[int]] = defaultdict(list)
    for source, destination in edges:
        after[source].append(destination)
        before[destination].append(source)

    loops: dict[int, set[int]] = defaultdict(set)
    for end, head in edges:
        if head <= end and end not in _reached(0, after, avoiding=head):
            body = _reached(end, before, avoiding=head) | {head}
            loops[head] |= {index for index in body if index <= end}  # less the spins that were moved out
    return list(loops.values())


def _reached(start: int, edges: Mapping[int, Iterable[int]], avoiding: int) -> set[int]:
    seen, todo = {avoiding}, [start]
    while todo:
        if (node := todo.pop()) not in seen:
            seen.add(node)
            todo.extend(edges.get(node, ()))
    return seen - {avoiding}


def _stalled(body: list[_Instruction]) -> int:
    # Starting at a wgmma carries a drain at the end of the body over the back edge.
    first = next(index for index, instruction in enumerate(body) if instruction.is_product)
    stalled, idle = 0, False
    for instruction in body[first:] + body[:first]:
        idle = idle and not instruction.is_product
        stalled += idle and not instruction.is_any("FADD", "FFMA")
        idle = idle or instruction.is_drain
    return stalled
