"""`mmatune.emulate`: a call of a Triton kernel, on the CPU."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

from msgspec.structs import astuple

from mmatune.analysis.emulation_report import lines_of, report_of, with_source
from mmatune.analysis.triton_calls.arguments import Arguments
from mmatune.analysis.triton_calls.compiling import bound
from mmatune.analysis.triton_calls.tensors import as_numpy, is_array, like
from mmatune.emulation_records import EmulationReport
from mmatune.errors import InputError
from mmatune.isa.gpus import parse_gpu
from mmatune.verify.emulator import parse
from mmatune.verify.emulator.gemm.arrays import run_on_arrays
from mmatune.verify.emulator.gemm.judging import ArrayJudge
from mmatune.verify.emulator.gemm.limits import arrays_budget
from mmatune.verify.emulator.launcher import choose_arch, find_entry
from mmatune.verify.emulator.ptx.facts import product_types
from mmatune.verify.emulator.ptx.linker import link
from mmatune.verify.expected import Expected

Grid = int | Sequence[int] | Callable[[dict[str, Any]], Sequence[int]]

_SCRATCH = {"Triton's scratch": "global_scratch_size", "the profiler's scratch": "profile_scratch_size"}


class Emulated(EmulationReport, frozen=True, kw_only=True):
    """What `mmatune emulate --json` prints, and the `outputs`: by name, a copy of each array that was written."""

    outputs: dict[str, Any]

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return "\n".join(text for _, text in lines_of(self))


def emulate(
    kernel: Any,
    grid: Grid,
    /,
    *args: Any,
    expected: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
    strict: bool = False,
    gpu: str = "h100",
    **kwargs: Any,
) -> Emulated:
    """Run `kernel[grid](*args, **kwargs)` on the CPU, and check its synchronisation and its result.

    `kernel` is a compiled Triton kernel, or a `@triton.jit` function, which is compiled for `gpu`. Arrays are numpy's
    or PyTorch's, and are left unchanged. `expected` is what the kernel's output should be, or a dict of such by the
    argument's name. Without it, only a kernel that takes two matrices and writes their product is `ok`.
    """
    compiled, named, remarks = bound(kernel, args, kwargs, parse_gpu(str(gpu)))
    if "ptx" not in compiled.asm:
        raise InputError(f"{compiled.name} was not compiled for an NVIDIA card")
    ptx, meta, arguments = compiled.asm["ptx"], compiled.metadata, Arguments(compiled, named)
    x, y, z = _extents(grid(named) if callable(grid) else grid)
    theirs = _expected(expected, rtol, atol, arguments)
    scratch = {
        name: getattr(meta, size) * meta.num_ctas * x * y * z
        for name, size in _SCRATCH.items()
        if hasattr(meta, size)
    }

    def params(addresses: Mapping[str, int]) -> list[bytes]:
        return [*arguments.encoded(addresses), *(addresses[name].to_bytes(8, "little") for name in scratch)]

    try:
        module = parse(ptx)
        entry = find_entry(module, meta.name)
        program = link(module, entry, choose_arch(module, None))
        judge = ArrayJudge(
            arguments.arrays, product_types(program) if program.uses_tensor_cores else None, theirs
        )
        sizes = (array.size for array in arguments.arrays.values())
        budget = arrays_budget(sizes, x * y * z * meta.num_ctas, program.uses_tensor_cores)
        run, outputs = run_on_arrays(
            module, entry.name, arguments.arrays, scratch, params, judge, strict=bool(strict),
            grid=(x * meta.num_ctas, y, z), block=entry.directives.get("reqntid", (32 * meta.num_warps, 1, 1)),
            cluster=(meta.num_ctas, 1, 1), shared_bytes=meta.shared, budget=budget,
            programmatic=bool(getattr(meta, "launch_pdl", False)),
        )  # fmt: skip
    except InputError as error:
        raise InputError(with_source(error, ptx)) from None
    report = report_of(run, ptx, judge.problem, remarks)
    copies = {name: like(arguments.originals[name], output.values) for name, output in outputs.items()}
    return Emulated(*astuple(report), outputs=copies)


def _extents(grid: Any) -> tuple[int, int, int]:
    extents = list(grid) if isinstance(grid, tuple | list) else [grid]
    if not 1 <= len(extents) <= 3 or not all(
        isinstance(each, Integral) and int(each) > 0 for each in extents
    ):
        raise InputError(
            f"the grid is {reprlib.repr(grid)}; it comes before the arguments, as 1 to 3 positive numbers"
        )
    x, y, z, *_ = (*map(int, extents), 1, 1)
    return x, y, z


def _expected(
    given: Any, rtol: float | None, atol: float | None, arguments: Arguments
) -> dict[str | None, Expected]:
    if given is None:
        if (rtol, atol) != (None, None):
            raise InputError("rtol and atol go with expected")
        return {}
    found = {}
    for name, values in (given if isinstance(given, Mapping) else {None: given}).items():
        if name is not None and name not in arguments.arrays:
            raise InputError(f"expected names {name!r}, and the arrays are {', '.join(arguments.arrays)}")
        if not is_array(values):
            raise InputError(f"expected is a {type(values).__name__}; it must be a numpy array or a tensor")
        found[name] = Expected(as_numpy("expected", values), rtol, atol)
    return found
