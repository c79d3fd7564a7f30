"""What a search runs on: the card that is present, or the cost model's picture of one."""

import hashlib
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mmatune.codegen.toolchain import tool_version
from mmatune.errors import InputError, ToolError
from mmatune.isa.gpus import GPUS, Gpu
from mmatune.records import Target
from mmatune.runtime.device import probe
from mmatune.runtime.values import Device

_DEFAULT = GPUS["h100"]
_PACKAGE = Path(__file__).parents[1]


@dataclass(frozen=True)
class Machine:
    """With no `device`, times are predicted, and `why_predicted` gives the reason."""

    gpu: Gpu
    device: Device | None = None
    why_predicted: str = ""

    @property
    def target(self) -> Target:
        card = (self.device.name, self.device.driver) if self.device else (None, None)
        return Target(self.gpu.name, self.gpu.arch, tool_version("ptxas"), *card)

    def require_device(self, purpose: str) -> Device:
        if self.device is None:
            raise ToolError(f"{purpose} needs a Hopper GPU: {self.why_predicted}")
        return self.device


def find_machine(gpu: str | None = None, *, predict: bool = False) -> Machine:
    """Measure on the card that is present, unless `gpu` names another model or `predict` is set."""
    named = None if gpu is None else GPUS.get(gpu.strip().lower())
    if gpu is not None and named is None:
        raise InputError(f"unknown GPU {gpu!r}; the GPUs are {', '.join(GPUS)}")
    try:
        device = probe()
    except ToolError as error:
        return Machine(named or _DEFAULT, why_predicted=str(error))
    present = _describe(device)
    if named and named.name != present.name:
        return Machine(named, why_predicted=f"the card here is {device.name}, not {named.name}")
    if not named and present.arch != _DEFAULT.arch:
        return Machine(
            _DEFAULT, why_predicted=f"the card here, {device.name}, is {device.arch} and not Hopper"
        )
    return (
        Machine(present, why_predicted="a prediction was asked for") if predict else Machine(present, device)
    )


def _describe(device: Device) -> Gpu:
    """Limits come from the driver. It gives only the top clock, so a known model keeps its quoted one."""
    slug = re.sub(r"[^a-z0-9]+", "", device.name.lower())
    known = next((gpu for gpu in GPUS.values() if gpu.name in slug), None)
    return Gpu(
        name=known.name if known else slug,
        arch=device.arch,
        sm_count=device.sm_count,
        smem_per_block=device.smem_per_block,
        l2_bytes=device.l2_bytes,
        memory_bytes=device.memory_bytes,
        dram_bytes_per_s=device.dram_bytes_per_s,
        clock_mhz=known.clock_mhz if known and known.sm_count == device.sm_count else device.clock_mhz,
        flops_per_clock=(known or _DEFAULT).flops_per_clock,
    )


@cache
def generator_digest(measured: bool) -> str:
    """Changes with the code that makes a kernel and gives it a time, so that old trials are not reused."""
    patterns = (
        "config.py",
        "plan/*.py",
        "isa/*.py",
        "codegen/*.py",
        "runtime/*.py" if measured else "search/model/*.py",
    )
    files = [path for pattern in patterns for path in sorted(_PACKAGE.glob(pattern))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]
