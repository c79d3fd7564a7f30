"""Assembling PTX, with a cache of cubins.

The ptxas binary does the work, because the driver's JIT and nvJitLink drop `setmaxnreg`.
"""

import contextlib
import hashlib
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import msgspec

from mmatune.codegen.toolchain import run_tool, tool_version
from mmatune.errors import ToolError
from mmatune.files import write_atomically


@dataclass(frozen=True)
class Assembly:
    """`log` is what `ptxas -v` printed. `cubin` is empty if it refused the text."""

    cubin: bytes
    log: str
    cached: bool = False


class _Entry(msgspec.Struct):
    log: str
    cubin_sha256: str


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mmatune"


def assemble(ptx: str, arch: str) -> Assembly:
    """Run ptxas, unless this version of it has seen this text before. Safe to call from many threads."""
    key = hashlib.sha256(f"{tool_version('ptxas')}\n{arch}\n{ptx}".encode()).hexdigest()[:32]
    stem = cache_folder() / key
    # The cache only saves time: a missing or damaged entry is made again, and one that cannot be kept is not.
    with contextlib.suppress(OSError, msgspec.DecodeError):
        entry = msgspec.json.decode(stem.with_suffix(".json").read_bytes(), type=_Entry)
        cubin = stem.with_suffix(".cubin").read_bytes()
        if hashlib.sha256(cubin).hexdigest() == entry.cubin_sha256:
            return Assembly(cubin, entry.log, cached=True)

    assembly = run_ptxas(ptx, arch)
    if assembly.cubin:
        entry = _Entry(assembly.log, hashlib.sha256(assembly.cubin).hexdigest())
        files = {".ptx": ptx.encode(), ".cubin": assembly.cubin, ".json": msgspec.json.encode(entry)}
        with contextlib.suppress(OSError):
            stem.parent.mkdir(parents=True, exist_ok=True)
            for suffix, data in files.items():
                write_atomically(stem.with_suffix(suffix), data)
    return assembly


def run_ptxas(ptx: str, arch: str) -> Assembly:
    with tempfile.TemporaryDirectory(prefix="mmatune-") as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        result = run_tool("ptxas", "-v", f"-arch={arch}", "kernel.ptx", "-o", "kernel.cubin", folder=folder)
        if result.returncode < 0:  # Ctrl-C or the kernel's OOM killer, which is no verdict on the text
            raise ToolError(f"ptxas was ended by signal {-result.returncode}")
        cubin = b"" if result.returncode else Path(folder, "kernel.cubin").read_bytes()
    return Assembly(cubin, result.stderr + result.stdout)
