"""One projection's tensors under a checkpoint's own names, read as numpy's arrays. PyTorch is never imported."""

import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmatune.errors import InputError
from mmatune.isa.types import BF16, E4M3, F16, F32, F64

Array = NDArray[Any]

FLOATS = tuple(each.storage.name for each in (F16, BF16, F32, F64))
# These quantise activations and the cache of keys and values. Only a kernel whose A is nvfp4 needs one.
_OF_ACTIVATIONS = (
    "input_scale",
    "input_scale_2",
    "input_global_scale",
    "input_zero_point",
    "k_scale",
    "v_scale",
)
_NARROW = (BF16.storage.name, E4M3.storage.name, "float8_e8m0fnu")  # which PyTorch does not give to numpy


class Tensors:
    """Names lose the module's path, if all have the same. With `expert`, it is that one of a stack of `experts`."""

    def __init__(self, given: Mapping[str, Any], expert: int | None = None, experts: int = 1) -> None:
        self._given, self._expert, self._experts = given, expert, experts
        if strange := [key for key in given if not isinstance(key, str)]:
            raise InputError(f"a tensor is named {strange[0]!r}; names are strings")
        short = [key.replace("_weight.", "_") for key in given]  # OpenAI's mlp1_weight.blocks
        start = os.path.commonprefix(short).rfind(".") + 1  # noqa: RUF071 (they are no paths)
        self._keys = {
            name[start:]: key for name, key in zip(short, given, strict=True) if given[key] is not None
        }
        self._unread = set(self._keys) - set(_OF_ACTIVATIONS)

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    def first_of(self, *names: str) -> str:
        if found := [name for name in names if name in self]:
            return found[0]
        raise InputError(
            f"{' or '.join(names)} is missing; the tensors are {', '.join(self._keys.values()) or 'none'}"
        )

    def given(self, name: str) -> Any:
        """As the caller has it, with every expert."""
        value = self._given[self._keys[self.first_of(name)]]
        if _is_tensor(value):
            return value
        if not isinstance(value, np.ndarray | np.generic | int | float | list | tuple):
            raise InputError(
                f"{name} is a {type(value).__name__}; it must be a PyTorch tensor or a numpy array"
            )
        try:
            return np.asarray(value)
        except ValueError:
            raise InputError(f"{name} is not rectangular") from None

    def split(self, experts: int) -> list["Tensors"]:
        return [Tensors(self._given, expert, experts) for expert in range(experts)]

    def read(self, name: str, *types: str, axes: int | None = None, is_shared: bool = False) -> Array:
        """A stack's experts share a single value, and with `is_shared` any vector."""
        value = self.given(name)
        self._unread.discard(name)
        shape = tuple(value.shape)
        if self._expert is not None and shape not in ((), (1,)) and not (is_shared and len(shape) == 1):
            if shape[0] != self._experts:
                raise InputError(f"{name} has the shape {shape}, and a stack's first axis is {self._experts}")
            value = value[self._expert]
        array = _from_tensor(name, value) if _is_tensor(value) else np.asarray(value)
        if array.dtype.name == "float8_e8m0fnu":
            array = array.view(np.uint8)
        if not (array.dtype.name in types if types else np.can_cast(array.dtype, np.float64, "same_kind")):
            raise InputError(f"{name} is {array.dtype}; it must be {' or '.join(types) or 'real numbers'}")
        if not array.size or axes not in (None, array.ndim):
            raise InputError(
                f"{name} has the shape {shape}; it must {f'have {axes} axes' if array.size else 'not be empty'}"
            )
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())

    def require_all_read(self) -> None:
        if self._unread:
            raise InputError(
                f"{self._keys[min(self._unread)]} is unknown here, and may change the product; "
                "apply it yourself, and leave it out"
            )


def require_shape(name: str, array: Array, shape: tuple[int, ...]) -> Array:
    if array.shape != shape:
        raise InputError(f"{name} has the shape {array.shape}, where the weights need {shape}")
    return array


def beside(like: Any, array: Array) -> Any:
    """In the library of `like`, and on its device."""
    if not _is_tensor(like):
        return array
    torch = sys.modules["torch"]
    return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name)).to(like.device)


def _is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _from_tensor(name: str, tensor: Any) -> Array:
    torch, dtype = sys.modules["torch"], str(tensor.dtype).removeprefix("torch.")
    try:
        if dtype == "float4_e2m1fn_x2":
            return np.asarray(tensor.view(torch.uint8).numpy(force=True))
        if dtype in _NARROW:
            bits = tensor.detach().resolve_neg().view(torch.int16 if tensor.itemsize == 2 else torch.uint8)
            return np.asarray(bits.numpy(force=True).view(dtype))
        return np.asarray(tensor.numpy(force=True))
    except (RuntimeError, TypeError) as error:
        raise InputError(f"{name} cannot be read: {error}") from None
