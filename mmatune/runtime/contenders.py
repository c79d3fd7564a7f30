"""Things that can be timed. Our kernels and the libraries' look alike to the code that times them."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from msgspec import UNSET
from numpy.typing import NDArray

from mmatune.launch import Kernel, Param
from mmatune.runtime import driver
from mmatune.runtime.buffers import Slot
from mmatune.runtime.workspace import Workspace


class Contender(Protocol):
    @property
    def workspace(self) -> Workspace | None:
        """What it keeps between launches, if we gave it the memory."""

    def enqueue(self, slot: Slot) -> None:
        """Put on the stream everything that computes the slot's C. It may be under capture."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Candidate:
    label: str
    contender: Contender


class Menu(Protocol):
    """A library's ways of doing one problem, of which the fastest is its baseline. It closes them all."""

    description: str
    candidates: list[Candidate]

    def close(self) -> None: ...


class UnavailableError(Exception):
    """A baseline that this machine lacks, or that does not take the problem."""


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


class LoadedKernel:
    def __init__(self, kernel: Kernel, stream: driver.Stream) -> None:
        self._launch = kernel.launch
        self._function = driver.Function(kernel.cubin, kernel.launch, stream)
        self._arguments: dict[Slot, driver.Arguments] = {}
        self.workspace: Workspace | None = None
        if kernel.launch.workspace_bytes:
            try:
                self.workspace = Workspace(kernel.launch.workspace_bytes, stream)
            except driver.CudaError as error:
                error.add_note(f"for a workspace of {kernel.launch.workspace_bytes:,} bytes")
                self._function.unload()
                raise

    def residency(self, sm_count: int) -> str:
        """A persistent grid that is not all resident takes a second wave, which no other figure shows."""
        try:
            resident = self._function.resident_ctas(sm_count)
        except driver.CudaError as error:
            return f"unknown ({error})"
        return f"{math.prod(self._launch.grid)} CTAs with room for {resident}"

    def enqueue(self, slot: Slot) -> None:
        if slot not in self._arguments:  # a tensor map holds its address, so each slot has its own
            values = [self._value(param, slot) for param in self._launch.params]
            self._arguments[slot] = driver.Arguments(values)
        self._function.launch(self._arguments[slot])

    def _value(self, param: Param, slot: Slot) -> NDArray[Any]:
        if param.tensor_map is not UNSET:
            tensor = param.tensor_map.tensor
            dtype = self._launch.problem.dtype(tensor)
            return driver.encode_tensor_map(param.tensor_map, dtype, getattr(slot, tensor))
        if param.pointer == "workspace":
            assert self.workspace
            return np.array([self.workspace.address], np.uint64)
        if param.pointer is not UNSET:
            return np.array([getattr(slot, param.pointer) if param.pointer else 0], np.uint64)
        if param.u32 is not UNSET:
            return np.array([param.u32], np.uint32)
        if param.u64 is not UNSET:
            return np.array([param.u64], np.uint64)
        return np.array([param.f32], np.float32)

    def close(self) -> None:
        if self.workspace:
            self.workspace.free()
        self._function.unload()
