"""How each file of an export is told from somebody's own of the same name."""

import re
from functools import partial
from pathlib import Path

from mmatune.bundle import BEST, CUBIN, LAUNCH, PTX, PTX_START
from mmatune.bundle.digests import is_unchanged
from mmatune.files import Kind
from mmatune.plan import ENTRY

_CUBIN = Kind.matching("a cubin of mmatune's", rb"\x7fELF.*\.text\.%b\0" % ENTRY.encode())


def _commented(name: str, words: str) -> Kind:
    """Its opening comment has these words, however they are wrapped. `*` stands for any others."""
    text = r"[\s/]+".join(".{1,600}?" if word == "*" else re.escape(word) for word in words.split())
    return Kind.matching(name, rb"// .{0,600}?" + text.encode())


def _unedited(kind: Kind, path: Path) -> bool:
    return kind.recognises(path) and is_unchanged(path) is not False


def _of_a_bundle(name: str, kind: Kind) -> Kind:
    """One that differs from its digest was edited, and is its editor's."""
    return Kind(f"a {name} as mmatune wrote it", partial(_unedited, kind))


_BUNDLE = {
    BEST: Kind.json("a result", "results", format=1),
    LAUNCH: Kind.json("a launch", "params", entry=ENTRY),
    PTX: Kind.matching("a kernel", re.escape(PTX_START).encode()),
    CUBIN: _CUBIN,
}
_MLIR = _commented("an MLIR export of mmatune's", "From mmatune's winner for")
_BY_NAME = {name: _of_a_bundle(name, kind) for name, kind in _BUNDLE.items()} | {
    "triton.json": Kind.json("a Triton export of mmatune's", "triton", "shapes", "left_out"),
    "triton_configs.py": Kind.matching(
        "a Triton export of mmatune's", rb'"""Configs for triton\.autotune, from mmatune\.'
    ),
    "layouts.ttgir": _MLIR,
    "instruction.mlir": _MLIR,
    "left-out.txt": Kind.matching("mmatune's list of shapes left out", rb"\d+x\d+x\d+-\S+ is left out: "),
}
_BY_ENDING = {
    "_kernel.h": _commented("a C export of mmatune's", "which mmatune made for"),
    "_kernel.cubin": _CUBIN,
    "_cutlass.hpp": _commented("a CUTLASS export of mmatune's", "CUTLASS kernel for * written by mmatune."),
    "_cutlass.json": Kind.json("a CUTLASS export of mmatune's", "cutlass", "kernel_name", "dropped"),
}


def kind_of(name: str) -> Kind:
    """Of the file that an export writes under this name, which may go through folders."""
    name = Path(name).name
    return _BY_NAME.get(name) or _BY_ENDING[name[name.rindex("_") :]]
