"""A kernel on a card: its module, its one or two launches, and their scratch memory."""

import threading
from contextlib import ExitStack

from mmatune.errors import InputError, ToolError
from mmatune.isa.instructions import arch_version
from mmatune.launch import Kernel, Launch
from mmatune.runtime import driver
from mmatune.runtime.device import probe
from mmatune.runtime.values import Device
from mmatune.serve import cuda
from mmatune.serve.arguments import Block
from mmatune.serve.scratch import Scratch

# A graph may outlive the last reference to its kernel, and the garbage collector may run under a capture,
# which forbids freeing. So nothing is released but by `close`.
_OPEN: set["Program"] = set()
_BAD_CUBIN = ("CUDA_ERROR_INVALID_IMAGE", "CUDA_ERROR_NO_BINARY_FOR_GPU", "CUDA_ERROR_NOT_FOUND")


class Program:
    def __init__(self, kernel: Kernel, ordinal: int | None) -> None:
        device = probe(ordinal or 0)
        try:
            if ordinal is None and (current := cuda.current_device()):
                device = probe(current)
            _require_fit(kernel.launch, device)
            self.context = cuda.Context(device.ordinal)
            with self.context.entered(), ExitStack() as cleanup:
                self._load(kernel, cleanup)
                self._cleanup = cleanup.pop_all()
        except driver.CudaError as error:
            if error.name in _BAD_CUBIN:
                raise InputError(f"kernel.cubin is damaged or is another kernel's: {error}") from None
            raise ToolError(f"the kernel cannot be loaded on {device.name}: {error}") from None
        self._lock = threading.Lock()
        _OPEN.add(self)

    def _load(self, kernel: Kernel, cleanup: ExitStack) -> None:
        launch, module = kernel.launch, driver.Module(kernel.cubin)
        cleanup.callback(module.unload)
        own = cuda.OwnStream()
        cleanup.callback(own.destroy)
        main = cuda.Entry(module, launch, own, launch.cluster, launch.programmatic)
        self._steps = [(main, Block(launch.params, launch.problem))]
        if repack := launch.repack:  # never programmatic: the last launch may still read the packed copies
            self._steps.insert(0, (cuda.Entry(module, repack, own), Block(repack.params, launch.problem)))
        if any(entry.parameter_sizes() != block.sizes for entry, block in self._steps):
            raise InputError("kernel.cubin is another kernel's: its parameters are not those of launch.json")
        self._scratch = Scratch(launch.scratch, own)
        cleanup.callback(self._scratch.free)

    def enqueue(self, addresses: dict[str, int], stream: int) -> None:
        """In the context. Threads take turns, or one's repacking could come between another's two launches."""
        with self._lock:
            if self not in _OPEN:
                raise InputError("the kernel is closed")
            if self._scratch.nbytes:
                addresses = addresses | self._scratch.addresses(stream)
            for _, block in self._steps:
                block.point_to(addresses)
            for entry, block in self._steps:
                entry.launch_on(stream, block)

    def close(self) -> None:
        with self._lock:
            if self in _OPEN:
                with self.context.entered():
                    cuda.wait_for_every_stream()
                    _OPEN.remove(self)
                    self._cleanup.close()


def _require_fit(launch: Launch, device: Device) -> None:
    """A cubin runs on the later cards of its major version, unless it is for one alone, as sm_90a is."""
    built, here = arch_version(launch.arch), arch_version(device.arch)
    card = f"GPU {device.ordinal}, {device.name},"
    if built != here and (launch.arch.endswith("a") or built // 10 != here // 10 or built > here):
        raise ToolError(f"the kernel is for {launch.arch}, and {card} is {device.arch}; tune it on this card")
    if launch.shared_bytes > device.smem_per_block:
        raise ToolError(
            f"the kernel needs {launch.shared_bytes} B of shared memory, and {card} allows "
            f"{device.smem_per_block} B; tune it on this card"
        )
