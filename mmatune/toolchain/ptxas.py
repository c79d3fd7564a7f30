"""Assembling PTX.

The ptxas binary does the work, because the driver's JIT and nvJitLink drop `setmaxnreg`.
"""

import re
import signal
from dataclasses import dataclass

from mmatune.errors import ToolError
from mmatune.toolchain import cache
from mmatune.toolchain.tools import run_tool, scratch_folder, tool_version

# ptxas exits with the same status for these as for a mistake in the text.
_NO_DISK = re.compile("Failed to write|could not be opened")
_NO_MEMORY = re.compile("Memory allocation failure|out of memory")


@dataclass(frozen=True)
class Assembly:
    """`log` is what `ptxas -v` printed. `cubin` is empty if it refused the text."""

    cubin: bytes
    log: str


def assemble(ptx: str, arch: str) -> Assembly:
    """Run ptxas, unless this version of it has seen this text before. Safe to call from many threads."""
    key = cache.key_for(tool_version("ptxas"), arch, ptx)
    if found := cache.fetch(key):
        return Assembly(*found)
    assembly = run_ptxas(ptx, arch)
    if assembly.cubin:
        cache.keep(key, ptx, assembly.cubin, assembly.log)
    return assembly


def run_ptxas(ptx: str, arch: str) -> Assembly:
    """A failure that is the machine's, and no verdict on the text, is a ToolError."""
    with scratch_folder() as folder:
        (folder / "kernel.ptx").write_text(ptx)
        result = run_tool("ptxas", "-v", f"-arch={arch}", "kernel.ptx", "-o", "kernel.cubin", folder=folder)
        log = result.stderr + result.stdout
        if not result.returncode:
            return Assembly((folder / "kernel.cubin").read_bytes(), log)
        if _NO_DISK.search(log):
            raise OSError(None, "ptxas could not write its output")
    if (status := result.returncode) < 0:  # Ctrl-C, the kernel's OOM killer or a limit on the size of files
        raise ToolError(f"ptxas was ended by signal {-status} ({signal.strsignal(-status)})")
    if _NO_MEMORY.search(log):
        raise ToolError("ptxas ran out of memory")
    if not re.search(r"\b(error|fatal)\s+:", log):
        raise ToolError(f"ptxas exited with status {status}: {' '.join(log.split()) or 'it gave no reason'}")
    return Assembly(b"", log)
