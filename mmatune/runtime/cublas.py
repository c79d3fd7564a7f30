"""The cuBLAS baseline, through PyTorch, on the same buffers and the same stream as our kernels."""

import importlib.metadata
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from mmatune.isa.types import FP8
from mmatune.problem import Problem
from mmatune.runtime.buffers import Slot
from mmatune.runtime.contenders import UnavailableError, first_line

Tensor = Any

_TORCH_TYPES = {
    "f16": "float16", "bf16": "bfloat16", "f32": "float32", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2",
}  # fmt: skip


def refusal(problem: Problem, *, fast_accum: bool) -> str | None:
    """Why PyTorch cannot have cuBLAS do exactly this problem, if it cannot."""
    if problem.a not in FP8 and fast_accum:
        return "fast accumulation applies only to fp8"
    if problem.a in FP8 and (problem.n % 16 or problem.k % 16):
        return "PyTorch takes fp8 only when N and K are multiples of 16"
    return unequal_work(problem)


def unequal_work(problem: Problem) -> str | None:
    """Why cuBLAS has no product of these types and layouts, if it has none."""
    if problem.acc != "f32":
        return f"the cuBLAS baseline accumulates in f32, not {problem.acc}"
    if problem.a in FP8 and problem.b in FP8:
        if problem.a == problem.b == "e5m2":
            return "cuBLAS does not multiply e5m2 by e5m2"
        if (problem.a_layout, problem.b_layout) != ("row", "col"):
            return "cuBLAS takes fp8 only with a row-major A and a column-major B"
        outputs = ["f16", "bf16", "f32"]
    elif problem.a == problem.b and problem.a in ("f16", "bf16"):
        outputs = [problem.a, "f32"]
    else:
        return f"there is no cuBLAS baseline for {problem.a} x {problem.b}"
    return None if problem.out in outputs else f"cuBLAS does not write {problem.a} products as {problem.out}"


def import_torch() -> Any:
    try:
        import torch
    except ModuleNotFoundError as error:
        hint = "install it with `pip install 'mmatune[cublas]'`"
        raise UnavailableError(f"the cuBLAS baseline needs PyTorch ({error}); {hint}") from None
    except (ImportError, OSError) as error:
        raise UnavailableError(f"PyTorch cannot be imported: {error}") from None
    if torch.version.cuda is None:
        raise UnavailableError(f"PyTorch {torch.__version__} was built without CUDA")
    if not torch.cuda.is_available():
        raise UnavailableError(f"PyTorch {torch.__version__} (CUDA {torch.version.cuda}) cannot use the GPU")
    return torch


def as_matrix(torch: Any, raw: Tensor, problem: Problem, tensor: str) -> Tensor:
    """View the bytes of "a", "b" or "c" as a matrix of its logical shape, without a copy."""
    matrix = raw.view(getattr(torch, _TORCH_TYPES[problem.dtype(tensor)])).view(problem.stored_shape(tensor))
    layout = {"a": problem.a_layout, "b": problem.b_layout, "c": "row"}[tensor]
    return matrix if layout == "row" else matrix.t()


def multiplier(
    torch: Any, problem: Problem, device: Any, *, fast_accum: bool
) -> Callable[[Tensor, Tensor, Tensor], object]:
    """A function that writes a x b into c with one library call."""
    if problem.a in FP8:
        one = torch.ones((), dtype=torch.float32, device=device)
        return lambda a, b, c: torch._scaled_mm(
            a, b, one, one, out_dtype=c.dtype, use_fast_accum=fast_accum, out=c
        )
    # By default PyTorch lets cuBLAS add split-K partial sums in the 16-bit type, which is less exact work.
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    if problem.out == problem.a:
        return lambda a, b, c: torch.mm(a, b, out=c)
    return lambda a, b, c: torch.mm(a, b, out_dtype=c.dtype, out=c)


class Cublas:
    """A contender. The constructor makes the first call, which loads libraries and makes a workspace."""

    workspace = None  # PyTorch keeps its own

    def __init__(
        self, problem: Problem, slots: list[Slot], stream: int, ordinal: int, *, fast_accum: bool
    ) -> None:
        if reason := refusal(problem, fast_accum=fast_accum):
            raise UnavailableError(reason)
        self._torch = torch = import_torch()
        self._problem = problem
        self.notes = _versions(torch)
        if problem.a not in FP8:
            self.notes["cublas_reduction"] = "split-K partial sums are added in f32"
        try:
            self._device = torch.device("cuda", ordinal)
            torch.cuda.set_device(self._device)
            self._stream = torch.cuda.ExternalStream(stream, device=self._device)
            with torch.cuda.stream(self._stream):
                self._multiply = multiplier(torch, problem, self._device, fast_accum=fast_accum)
                self._operands = {slot: [self._borrow(slot, name) for name in "abc"] for slot in slots}
        except (RuntimeError, TypeError, ValueError) as error:
            raise _refused(error) from None
        self.enqueue(slots[0])

    def _borrow(self, slot: Slot, tensor: str) -> Tensor:
        address = getattr(slot, tensor)
        shape = (self._problem.nbytes(tensor),)
        interface = {"shape": shape, "typestr": "|u1", "data": (address, False), "version": 2}
        raw = self._torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self._device)
        if raw.data_ptr() != address:
            raise UnavailableError("PyTorch copied the buffers instead of sharing them")
        return as_matrix(self._torch, raw, self._problem, tensor)

    def enqueue(self, slot: Slot) -> None:
        try:
            with self._torch.cuda.stream(self._stream):
                self._multiply(*self._operands[slot])
        except (RuntimeError, TypeError, ValueError) as error:
            raise _refused(error) from None

    def close(self) -> None:
        self._operands.clear()


def _refused(error: Exception) -> UnavailableError:
    return UnavailableError(f"PyTorch refused: {first_line(error)}")


def _versions(torch: Any) -> dict[str, str]:
    notes = {"torch": f"{torch.__version__} (CUDA {torch.version.cuda})"}
    major = str(torch.version.cuda).partition(".")[0]
    for wheel in (f"nvidia-cublas-cu{major}", "nvidia-cublas"):
        try:
            return notes | {"cublas": importlib.metadata.version(wheel)}
        except importlib.metadata.PackageNotFoundError:
            continue
    return notes | {"cublas": "the one that PyTorch was built with"}
