"""What this machine has, and what to do about what it lacks."""

import importlib.metadata
import platform

import msgspec

from mmatune import __version__
from mmatune.errors import ToolError
from mmatune.isa.families import FAMILIES
from mmatune.isa.instructions import instructions
from mmatune.runtime.device import probe_all
from mmatune.runtime.machine import why_unusable
from mmatune.runtime.nvml import NvmlError, driver_release
from mmatune.toolchain.cache import cache_folder
from mmatune.toolchain.tools import find_tool, tool_version


class Check(msgspec.Struct, frozen=True):
    """Only a `required` item stops mmatune from working when it is missing."""

    name: str
    ok: bool
    detail: str
    required: bool = False


def examine() -> list[Check]:
    gpu = _gpu()
    return [
        Check("mmatune", True, f"{__version__} on Python {platform.python_version()}"),
        _tool("ptxas", required=True),
        _tool("nvdisasm", required=False),
        gpu,
        *([_nvml()] if gpu.ok else []),
        _package("PyTorch", "torch", "the cuBLAS baseline needs a CUDA build"),
        _package("nvmath", "nvmath-python", "the cuBLASLt baseline of `bench` needs it"),
        _package("Triton", "triton", "the Triton baseline of `bench` needs it"),
        Check("cache", True, f"{cache_folder()} (safe to delete)"),
    ]


def _tool(name: str, *, required: bool) -> Check:
    try:
        return Check(name, True, f"{tool_version(name)} at {find_tool(name)}", required)
    except ToolError as error:
        return Check(name, False, str(error), required)


def _gpu() -> Check:
    advice = "searches will predict times instead of measuring them"
    try:
        devices = probe_all()
        device = next((each for each in devices if not why_unusable(each)), devices[0])
        reason = why_unusable(device)
    except ToolError as error:
        reason = str(error)
    if reason:
        return Check("GPU", False, f"{reason}; {advice}")
    present = {instruction.family for instruction in instructions(device.arch)}
    families = ", ".join(family for family in FAMILIES if family in present)
    found = f"{device.name}, {device.arch}, {device.sm_count} SMs, driver {device.driver}"
    alike = sum(each.model == device.model for each in devices)
    more = f"; --devices all uses {alike} of the {len(devices)} cards" if len(devices) > 1 else ""
    return Check("GPU", True, f"{found}; searches cover {families}{more}")


def _nvml() -> Check:
    try:
        return Check("NVML", True, f"{driver_release()}; throttling and other processes are watched for")
    except NvmlError as error:
        return Check("NVML", False, f"{error}; throttling and other processes will go unnoticed")


def _package(name: str, distribution: str, need: str) -> Check:
    advice = f"{need}: pip install {distribution}"
    try:
        version = importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return Check(name, False, f"not installed; {advice}")
    cpu_only = version.endswith("+cpu")
    return Check(name, not cpu_only, f"{version}; {advice}" if cpu_only else version)
