"""How to start a kernel: the contents of `launch.json`."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import UNSET, Meta, UnsetType
from numpy.typing import NDArray

from mmatune.errors import InputError
from mmatune.problem import Problem

Tensor = Literal["a", "b", "c"]
Packed = Literal["packed_a", "packed_b"]
Mapped = Literal[Tensor, Packed, "addend"]
Buffer = Literal[Mapped, "workspace", "bias", "scale_a", "scale_b"]
Positive = Annotated[int, Meta(ge=1)]
Dim3 = tuple[Positive, Positive, Positive]
_SCALARS = {"u32": np.uint32, "s32": np.int32, "u64": np.uint64, "f32": np.float32, "f64": np.float64}


class TensorMap(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The arguments of `cuTensorMapEncodeTiled`. Elements out of bounds load as zero.

    `dims` and `box` count elements, innermost first; `stride_bytes` omits the innermost.
    """

    tensor: Mapped
    dims: tuple[Positive, ...]
    stride_bytes: tuple[Positive, ...]
    box: tuple[Positive, ...]
    swizzle: Literal[0, 32, 64, 128]
    l2_promotion: Literal[128, 256] = 128

    def dtype(self, problem: Problem) -> str:
        """A packed copy has its input's."""
        return problem.tensor(self.tensor.removeprefix("packed_")).dtype.name


class Param(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One kernel parameter. Exactly one field is set; a null `pointer` is the address 0."""

    pointer: Buffer | UnsetType | None = UNSET
    u32: Annotated[int, Meta(ge=0, lt=2**32)] | UnsetType = UNSET
    u64: Annotated[int, Meta(ge=0)] | UnsetType = UNSET
    f32: float | UnsetType = UNSET
    tensor_map: TensorMap | UnsetType = UNSET
    s32: Annotated[int, Meta(ge=-(2**31), lt=2**31)] | UnsetType = UNSET
    f64: float | UnsetType = UNSET

    def __post_init__(self) -> None:
        if sum(value is not UNSET for value in msgspec.structs.astuple(self)) != 1:
            raise InputError(f"a parameter has exactly one of {', '.join(self.__struct_fields__)}")
        if self.u64 is not UNSET and self.u64 >= 2**64:
            raise InputError(f"{self.u64} does not fit a u64")

    @property
    def kind(self) -> str:
        """The name of the field that is set."""
        return next(name for name in self.__struct_fields__ if getattr(self, name) is not UNSET)

    @property
    def scalar(self) -> NDArray[Any]:
        """A number as the kernel takes it. For a pointer, the address 0."""
        if self.kind not in _SCALARS:
            return np.zeros(1, np.uint64)
        with np.errstate(over="ignore"):
            return np.array([getattr(self, self.kind)], _SCALARS[self.kind])

    @property
    def buffer(self) -> Buffer | None:
        """The memory that it points to or maps."""
        return self.tensor_map.tensor if self.tensor_map else self.pointer or None


class Repack(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A launch of another entry of the same module, which copies inputs into buffers that the kernel can read.

    The caller provides `packed_a` and `packed_b`, of these sizes and with any contents.
    """

    entry: str
    grid: Dim3
    block: Dim3
    shared_bytes: Annotated[int, Meta(ge=0)]
    params: tuple[Param, ...]
    packed_a_bytes: Annotated[int, Meta(ge=0)]
    packed_b_bytes: Annotated[int, Meta(ge=0)]


class Launch(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One kernel launch. `shared_bytes` is dynamic shared memory; `params` are in `.entry` order.

    The caller zeroes `workspace_bytes` of device memory once, and may then reuse them for any number of
    launches in one stream. `programmatic` asks for programmatic stream serialisation. A `repack` goes
    ahead of every launch, in the same stream, and counts in its time.
    """

    entry: str
    arch: str
    grid: Dim3
    block: Dim3
    cluster: Dim3
    shared_bytes: Annotated[int, Meta(ge=0)]
    problem: Problem
    params: tuple[Param, ...]
    workspace_bytes: Annotated[int, Meta(ge=0)] = 0
    programmatic: bool = False
    repack: Repack | None = None

    def __post_init__(self) -> None:
        if not self.workspace_bytes and any(param.pointer == "workspace" for param in self.params):
            raise InputError("a parameter points to the workspace, but workspace_bytes is 0")
        present = {None, "c", *self.problem.inputs, *self.scratch}
        for param in (*self.params, *(self.repack.params if self.repack else ())):
            if param.buffer not in present:
                raise InputError(f"a parameter points to {param.buffer}, which this launch does not have")

    @property
    def scratch(self) -> dict[str, int]:
        """The bytes of each buffer that the caller provides beside the problem's tensors."""
        sizes = {"workspace": self.workspace_bytes}
        if self.repack:
            sizes |= {"packed_a": self.repack.packed_a_bytes, "packed_b": self.repack.packed_b_bytes}
        return {name: nbytes for name, nbytes in sizes.items() if nbytes}


@dataclass(frozen=True)
class Kernel:
    """An assembled kernel with the launch that runs it."""

    ptx: str
    cubin: bytes
    launch: Launch


def parse_launch(text: str | bytes) -> Launch:
    try:
        return msgspec.json.decode(text, type=Launch)
    except msgspec.DecodeError as error:
        raise InputError(f"not a launch description: {error}") from None
