"""What DLPack does not tell: a library's current stream, and how it allocates. None is ever imported here."""

import operator
import sys
from collections.abc import Container
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from mmatune.errors import InputError
from mmatune.serve.dlpack import Form, element_name

LEGACY_STREAM = 1  # the default stream's name in DLPack and in the driver, for which libraries say 0


class _Torch:
    def current_stream(self, ordinal: int) -> int:
        # Triton and Inductor launch through this too. `torch.cuda.current_stream` builds an object each time.
        return sys.modules["torch"]._C._cuda_getCurrentRawStream(ordinal) or LEGACY_STREAM

    def shareable(self, name: str, array: Any, ordinal: int) -> Any:
        """The same memory, in an array that the library will export."""
        if (index := array.get_device()) != ordinal:
            raise InputError(f"{name} is on GPU {index}, and the kernel is loaded on GPU {ordinal}")
        if not array.requires_grad:
            return array
        if sys.modules["torch"].is_grad_enabled():
            raise InputError(
                f"{name} requires a gradient, and the kernel has no backward pass; "
                "call it under torch.no_grad(), or detach the tensor"
            )
        return array.detach()

    def empty(self, form: Form, like: Any) -> Any:
        torch = sys.modules["torch"]
        dtype = getattr(torch, element_name(form.element))
        return torch.empty_strided(form.shape, form.strides, dtype=dtype, device=like.device)


class _Cupy:
    def current_stream(self, ordinal: int) -> int:
        return sys.modules["cupy"].cuda.get_current_stream(ordinal).ptr or LEGACY_STREAM

    def shareable(self, name: str, array: Any, ordinal: int) -> Any:
        return array

    def empty(self, form: Form, like: Any) -> Any:
        dtype, padded = element_name(form.element), (*form.shape[:-1], form.strides[-2])
        try:
            with like.device:
                return sys.modules["cupy"].empty(padded, dtype)[..., : form.shape[-1]]
        except (TypeError, ValueError) as error:
            raise InputError(f"this CuPy cannot allocate {dtype} ({error}); pass out=") from error


Library = _Torch | _Cupy
_TORCH, _CUPY = _Torch(), _Cupy()
_AS_IT_IS = nullcontext()


def selecting(ordinal: int, libraries: Container[Library | None]) -> AbstractContextManager[object]:
    """PyTorch exports only the tensors of its current device."""
    if _TORCH in libraries and (cuda := sys.modules["torch"].cuda).current_device() != ordinal:
        selection: AbstractContextManager[object] = cuda.device(ordinal)
        return selection
    return _AS_IT_IS


def library_of(array: Any) -> Library | None:
    """None for another library's array, and for a tensor that is not on a card."""
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        return _TORCH if array.is_cuda else None
    return _CUPY if (cupy := sys.modules.get("cupy")) and isinstance(array, cupy.ndarray) else None


def stream_handle(stream: Any) -> int:
    """Of a stream object from PyTorch, CuPy or cuda.core, a CUstream, or a handle."""
    if hasattr(stream, "__cuda_stream__"):
        _, handle = stream.__cuda_stream__()
    elif hasattr(stream, "getPtr"):  # cuda.bindings
        handle = int(stream)
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(handle, bool) or not hasattr(handle, "__index__") or not 0 <= handle < 2**64:
        raise InputError(f"stream is {stream!r}; it must be a CUDA stream, or its handle as an integer")
    return operator.index(handle) or LEGACY_STREAM
