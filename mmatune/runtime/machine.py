"""What a search runs on: the card that is present, or the cost model's picture of one."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from mmatune.errors import ToolError
from mmatune.isa.gpus import GPUS, Gpu, is_kind_of, parse_gpu, recognise
from mmatune.isa.instructions import ARCHS, arch_version
from mmatune.records import Target
from mmatune.runtime.device import probe_all, why_too_old
from mmatune.runtime.values import TIMING_METHOD, Device
from mmatune.toolchain.tools import run_tool, tool_version

_DEFAULT = GPUS["h100"]
_PACKAGE = Path(__file__).parents[1]
_PLANNING = ("arithmetic", "isa", "config", "problem", "launch", "plan")
_SHAPING = (*_PLANNING, "codegen", "toolchain", "verify/assembly")
_PREDICTING = ("search/model", "export")  # another compiler's limits and model are in its folder there


@dataclass(frozen=True)
class Machine:
    """With no `device`, times are predicted, and `why_predicted` gives the reason.

    `wanted` and `predict` are what `find_machine` was asked, which holds for other cards too.
    """

    gpu: Gpu
    device: Device | None = None
    why_predicted: str = ""
    wanted: str | None = field(default=None, compare=False)
    predict: bool = field(default=False, compare=False)

    @property
    def target(self) -> Target:
        card = (self.device.name, self.device.driver) if self.device else (None, None)
        return Target(self.gpu.name, self.gpu.arch, tool_version("ptxas"), *card)

    @property
    def generator(self) -> str:
        """A digest of the code, and of the card's limits, which shape its kernels and can differ under one name."""
        return _short(f"{generator_digest(self.device is not None)} {replace(self.gpu, memory_bytes=0)}")

    @property
    def method(self) -> str:
        """A digest of what decides a given kernel's time here, apart from the driver."""
        if not (card := self.device):
            return ""
        return _short(f"{TIMING_METHOD} {card.model} {card.clock_mhz} {card.dram_bytes_per_s}")

    def require_device(self, purpose: str) -> Device:
        if self.device is None:
            raise ToolError(f"{purpose} needs a GPU: {self.why_predicted}")
        return self.device


def find_machine(gpu: str | None = None, *, predict: bool = False) -> Machine:
    """Measure on the first card that will do, unless `gpu` names a model that is absent or `predict` is set."""
    named = None if gpu is None else parse_gpu(gpu)
    try:
        options = [_machine_on(device, named, predict) for device in probe_all()]
    except ToolError as error:
        options = [Machine(named or _DEFAULT, why_predicted=str(error))]
    chosen = next((option for option in options if option.device), options[0])
    return replace(chosen, wanted=named.name if named else None, predict=predict)


def _machine_on(device: Device, named: Gpu | None, predict: bool) -> Machine:
    present = describe(device)
    if named and not is_kind_of(present.name, named.name):
        return Machine(named, why_predicted=f"the card here is {device.name}, not {named.name}")
    if reason := _why_no_kernels(device):
        return Machine(named or _DEFAULT, why_predicted=reason)
    reason = why_too_old(device.cuda) or ("a prediction was asked for" if predict else None)
    return Machine(present, why_predicted=reason) if reason else Machine(present, device)


def why_unusable(device: Device) -> str | None:
    """Why no kernel of ours can run on the card, if none can."""
    return _why_no_kernels(device) or why_too_old(device.cuda)


def _why_no_kernels(device: Device) -> str | None:
    card = f"the card here, {device.name}, is {device.arch}"
    if arch_version(device.arch) < 80:
        return f"{card}, and kernels are generated for sm_80 and later"
    if device.arch not in ARCHS and f"'{device.arch}'" not in run_tool("ptxas", "--help").stdout:
        return (
            f"{card}, which ptxas {tool_version('ptxas')} does not know; "
            "get a newer one with `pip install --upgrade nvidia-cuda-nvcc`"
        )
    return None


def describe(device: Device) -> Gpu:
    """Limits come from the driver, and peak rates from the table of cards."""
    gpu = recognise(device.name, device.arch, device.sm_count, device.clock_mhz)
    return replace(
        gpu,
        smem_per_block=device.smem_per_block,
        l2_bytes=device.l2_bytes,
        memory_bytes=device.memory_bytes,
        dram_bytes_per_s=device.dram_bytes_per_s or gpu.dram_bytes_per_s,
    )


def generator_digest(measured: bool) -> str:
    """Changes with the code that makes a kernel, or predicts its time."""
    return code_digest(*_SHAPING, *(() if measured else _PREDICTING))


@cache
def code_digest(*places: str) -> str:
    """Of every file in these modules and folders of the package, as they were when first asked for."""
    contents = (file.read_bytes() for place in places for file in _sources(place))
    return hashlib.sha256(b"\0".join(contents)).hexdigest()[:12]


def _short(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _sources(place: str) -> list[Path]:
    """A module is named as a folder is, so that it may become one. One that is missing cannot be read."""
    if not (path := _PACKAGE / place).is_dir():
        return [path.with_suffix(path.suffix or ".py")]
    files = (file for file in path.rglob("[!.]*") if file.is_file())
    return sorted(file for file in files if file.parent.name != "__pycache__")
