"""`mmatune.pack_weights`: finding each expert's projections, joining them along N, and packing them."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from msgspec.structs import replace

from mmatune.errors import InputError
from mmatune.problem import Problem
from mmatune.records import Result
from mmatune.serve.checkpoints.fitting import fitted
from mmatune.serve.checkpoints.formats import CHECKPOINTS, Checkpoint, format_of
from mmatune.serve.checkpoints.tensors import Array, Tensors, beside
from mmatune.serve.dispatch import read_export
from mmatune.serve.dlpack import element_name
from mmatune.serve.operands import Operand
from mmatune.verify.operands import stored_rows

Layer = Mapping[str, Any] | Sequence[Mapping[str, Any]]


class _HasResult(Protocol):
    """A `Gemm`, or a `Tuned`, whose module imports the search."""

    @property
    def result(self) -> Result: ...


def pack_weights(
    kernel: _HasResult | str | os.PathLike[str],
    tensors: Layer | Sequence[Layer],
    checkpoint: str = "logical",
) -> dict[str, Any]:
    """A quantised layer's tensors as a kernel's keyword arguments, for `kernel(x, **packed)`.

    `kernel` is a `Gemm`, a `Tuned` or an export's folder. `checkpoint` is "awq", "gptq_v1", "gptq_v2",
    "compressed-tensors", "gpt-oss", "modelopt", "quark" or "fp8"; or "logical", for `b`, `scale_b` and `zero_b`
    as `emulate` takes them.

    `tensors` maps the checkpoint's own names to PyTorch's tensors or numpy's arrays, and the results are of that
    kind and on that device. A list of mappings is fused along N, as q, k and v or gate and up are.
    A grouped kernel takes a list with one such entry for each expert, or tensors with a first axis of experts.
    For a kernel whose A is nvfp4, `global_scale` includes the checkpoint's scale of the activations.
    A `bias` is packed with the rest. Whatever the kernel would get wrong raises `InputError`.
    """
    problem, kind = _problem(kernel), _checkpoint(checkpoint)
    experts = _experts(tensors, kind, problem.tensor("b").copies)
    one = replace(problem.ungrouped, batch=1)
    memory: dict[str, Array] = {}
    shared: set[float] = set()
    for index, projections in enumerate(experts):
        try:
            arrays, input_scales = _joined(projections, kind, one)
            shared = shared | input_scales if problem.gather else input_scales
            _require_one(shared)
        except InputError as error:
            raise InputError(f"expert {index}: {error}" if experts[1:] else str(error)) from None
        for name, array in arrays.items():
            if name not in memory:
                memory[name] = np.zeros((len(experts), one.tensor(name).nbytes), np.uint8)
            spec = one.tensor(name)
            rows = memory[name][index].reshape(-1, spec.stride_bytes)
            rows[:, : spec.row_bytes] = stored_rows(
                one, name, array if spec.role == "microscale" else array.T
            )[0]
    like = _codes(experts[0][0], kind)
    return {name: beside(like, _in_form(problem, name, raw)) for name, raw in memory.items()}


def _require_one(input_scales: set[float]) -> None:
    if len(input_scales) > 1:
        raise InputError(
            f"weights that share an A have input scales from {min(input_scales):g} to {max(input_scales):g}; "
            "give them all the one that A is quantised with, such as the largest"
        )


def _problem(kernel: object) -> Problem:
    if isinstance(kernel, str | os.PathLike):
        problem = read_export(Path(kernel), reassemble=False).problem
    elif isinstance(result := getattr(kernel, "result", None), Result):
        problem = result.problem
    else:
        raise InputError(
            f"the kernel is a {type(kernel).__name__}; it must be a Gemm, a Tuned or an export's folder"
        )
    if not format_of(problem):
        raise InputError(
            f"the kernel for {problem} takes B as it is, with no packing; for quantised weights, tune with --weights"
        )
    return problem


def _checkpoint(name: object) -> Checkpoint:
    if isinstance(name, str) and name == "gptq":
        raise InputError(
            "GPTQ's two versions differ by one in the zero; give \"gptq_v2\" if the config's checkpoint_format "
            'is that, and "gptq_v1" if it is "gptq" or absent'
        )
    if not isinstance(name, str) or name not in CHECKPOINTS:
        raise InputError(f"unknown checkpoint {name!r}; the kinds are {', '.join(CHECKPOINTS)}")
    return CHECKPOINTS[name]


def _codes(tensors: Tensors, kind: Checkpoint) -> Any:
    try:
        name = tensors.first_of(*kind.names)
    except InputError as error:
        others = [key for key, each in CHECKPOINTS.items() if any(name in tensors for name in each.names)]
        raise InputError(f"{error}{'; checkpoint= may be ' if others else ''}{' or '.join(others)}") from None
    return tensors.given(name)


def _listed(given: object) -> Sequence[Any]:
    if isinstance(given, Mapping):
        return [given]
    if not isinstance(given, Sequence) or isinstance(given, str | bytes) or not given:
        what = "an empty list" if isinstance(given, list) else f"a {type(given).__name__}"
        raise InputError(f"{what} is given for a layer's tensors, which are a mapping or a list of mappings")
    return given


def _projections(given: object) -> list[Tensors]:
    if strange := [each for each in _listed(given) if not isinstance(each, Mapping)]:
        raise InputError(f"a projection is a {type(strange[0]).__name__}; it must map names to tensors")
    return [Tensors(each) for each in _listed(given)]


def _experts(given: object, kind: Checkpoint, count: int) -> list[list[Tensors]]:
    """The projections of each, or of each product of a batch. Nothing is unpacked yet."""
    entries = [_projections(each) for each in _listed(given)]
    every = [each for entry in entries for each in entry]
    stacks = [_codes(each, kind).shape[: -kind.axes] for each in every]
    if any(stacks):
        if wrong := [stack for stack in stacks if stack != (count,)]:
            raise InputError(_miscounted(" x ".join(map(str, wrong[0])) or "1", count))
        return [list(each) for each in zip(*(stack.split(count) for stack in every), strict=True)]
    if count == 1 and len(every) == len(entries):
        return [every]
    if len(entries) != count:
        raise InputError(_miscounted(str(len(entries)), count))
    return entries


def _miscounted(given: str, count: int) -> str:
    return f"the number of experts is {given} in the tensors, and {count} in the kernel, as --groups sets it"


def _joined(
    projections: list[Tensors], kind: Checkpoint, problem: Problem
) -> tuple[dict[str, Array], set[float]]:
    """With the input scales that went into it."""
    parts, input_scales, gating = [], set[float](), problem.epilogue.gating
    for index, tensors in enumerate(projections):
        try:
            layer = kind.read(tensors, problem)
            tensors.require_all_read()
            if layer.is_interleaved and gating == "halves":
                raise InputError(
                    f"gate and up alternate along N, and {problem.activation} takes them as halves; "
                    "tune with --activation swiglu_oai"
                )
            parts.append(fitted(layer, problem))
            input_scales.update(filter(None, [layer.input_scale]))
        except InputError as error:
            raise InputError(f"projection {index}: {error}" if projections[1:] else str(error)) from None
    sizes = [len(part["b"]) for part in parts]
    stated = f"the weights have N = {' + '.join(map(str, sizes))}"
    if sum(sizes) != problem.n:
        raise InputError(f"{stated}, and the kernel is for {problem}")
    if len(parts) == 1:
        return parts[0], input_scales
    if gating and sizes != [problem.out_n] * 2:
        raise InputError(f"{stated}, and {problem.activation} takes a gate and an up of one size")
    if any("bias" in part for part in parts):
        for part, size in zip(parts, sizes, strict=True):
            part.setdefault("bias", np.zeros(size, problem.tensor("bias").dtype.storage))
    join = _interleaved if gating == "interleaved" else np.concatenate
    return {name: join([part[name] for part in parts]) for name in parts[0]}, input_scales


def _interleaved(arrays: list[Array]) -> Array:
    return np.stack(arrays, axis=1).reshape(-1, *arrays[0].shape[1:])


def _in_form(problem: Problem, name: str, raw: Array) -> Array:
    spec = problem.tensor(name)
    if (raw[spec.copies :] != raw[0]).any():
        raise InputError(f"the products of a batch share one {name}, and these differ")
    form = Operand(spec).forms[-1 if spec.is_byte_coded else 0]
    values = raw[: spec.copies].view(dtype := np.dtype(element_name(form.element)))
    return np.ndarray(form.shape, dtype, values, strides=[step * dtype.itemsize for step in form.strides])
