"""NVIDIA's command-line tools: from their wheels, or else from a toolkit."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from cuda.pathfinder import find_nvidia_binary_utility

from mmatune.errors import InputError, StorageError, ToolError

_WHEELS = {"ptxas": "nvidia-cuda-nvcc", "nvdisasm": "nvidia-cuda-nvdisasm"}
_TIME_LIMIT_S = 120


@cache
def find_tool(name: str) -> str:
    path = find_nvidia_binary_utility(name) or shutil.which(name)
    if path is None:
        raise ToolError(
            f"{name} was not found; run `pip install {_WHEELS[name]}` or put a CUDA toolkit on PATH"
        )
    return str(path)


def run_tool(name: str, *arguments: str, folder: Path | None = None) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            [find_tool(name), *arguments], cwd=folder, capture_output=True, text=True, timeout=_TIME_LIMIT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ToolError(f"{name} could not be run: {error}") from None


@cache
def tool_version(name: str) -> str:
    output = run_tool(name, "--version").stdout
    match = re.search(r"\bV(\d+(?:\.\d+)+)", output)
    if not match:
        raise ToolError(f"{find_tool(name)} --version gave no version")
    return match[1]


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """For a tool's files."""
    try:
        with tempfile.TemporaryDirectory(prefix="mmatune-") as folder:
            yield Path(folder)
    except OSError as error:
        raise StorageError(
            f"cannot use the temporary folder {tempfile.tempdir or 'of this machine'}: {error.strerror}; "
            "make room there, or set TMPDIR to another"
        ) from None


def disassemble(cubin: bytes) -> str:
    """A ToolError means that nvdisasm is missing or of no use, which a caller may do without."""
    return run_nvdisasm(cubin, "--print-code")


def run_nvdisasm(code: bytes, *options: str) -> str:
    try:
        with scratch_folder() as folder:
            (folder / "kernel.cubin").write_bytes(code)
            result = run_tool("nvdisasm", *options, "kernel.cubin", folder=folder)
    except StorageError as error:
        raise InputError(str(error)) from None
    if result.returncode:
        raise ToolError(f"nvdisasm failed: {' '.join(result.stderr.split())}")
    return result.stdout
