"""The SASS of many kernels from one run of nvdisasm, which takes ten times longer to start than to read one."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from mmatune.toolchain.cubin import sections
from mmatune.toolchain.tools import run_nvdisasm

_INSTRUCTION = re.compile(r"^\s*/\*([0-9a-f]{4,})\*/.*", re.MULTILINE)
_BRANCH = re.compile(r"(\bBRA\b[^;\n]*?)0x([0-9a-f]+)\s*;")


def listings(cubins: Sequence[bytes], entry: str, arch: str) -> list[str]:
    """Of each cubin's `entry`, with branches to labels as `disassemble` has them. It fails as that does.

    The kernels are laid end to end as bare instructions. Branches are relative, so they keep their targets.
    """
    codes = [sections(cubin)[f".text.{entry}".encode()] for cubin in cubins]
    text = run_nvdisasm(b"".join(codes), "--binary", arch.replace("sm_", "SM"))
    targets = {int(branch[2], 16) for branch in _BRANCH.finditer(text)}
    ends = list(accumulate(map(len, codes)))
    lines: list[list[str]] = [[] for _ in codes]
    for line in _INSTRUCTION.finditer(_BRANCH.sub(r"\1`(.L_\2);", text)):
        address = int(line[1], 16)
        label = f".L_{address:x}:\n" if address in targets else ""
        lines[bisect_right(ends, address)].append(label + line[0])
    return ["\n".join(each) for each in lines]
