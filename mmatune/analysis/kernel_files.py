"""Running a kernel from its files, whoever made it: in the emulator, or on the card."""

import io
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from mmatune.analysis.emulation_report import report_of, with_source
from mmatune.bundle.digests import is_unchanged
from mmatune.bundle.plans import config_of, contradiction
from mmatune.emulation_records import EmulationReport
from mmatune.errors import InputError, notice
from mmatune.files import Kind, Output, held_still
from mmatune.isa.types import U4, U8
from mmatune.launch import Kernel, Launch, parse_launch
from mmatune.problem import Problem
from mmatune.runtime.card import Card
from mmatune.runtime.machine import find_machine
from mmatune.runtime.values import Failure, Timing
from mmatune.serve.dispatch import read_export
from mmatune.serve.operands import with_rows
from mmatune.toolchain.ptxas import assemble
from mmatune.verify.codes import holds_bits
from mmatune.verify.compare import Array, Comparison
from mmatune.verify.emulator import emulate, parse
from mmatune.verify.emulator.gemm.mistakes import in_one_message, mismatches
from mmatune.verify.expected import Expected
from mmatune.verify.launch_fields import launch_fields
from mmatune.verify.operands import Operands, as_operands, clipping, require_input
from mmatune.verify.tensors import File, mapped

MAX_FILE_BYTES = 2**24
_NPY = Kind.matching("a .npy file", rb"\x93NUMPY")


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"cannot read {path}: it is not UTF-8 text") from None
    if len(text) > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES} bytes")
    return text


def read_kernel(ptx: Path, launch: Path) -> tuple[str, Launch]:
    with held_still(ptx.parent, (ptx, launch)) as paths:
        source, description = map(read_text, paths)
    with suppress(InputError):
        return source, parse_launch(description)
    try:
        fields, mistakes = launch_fields(description)
    except InputError as error:
        raise InputError(f"{launch}: {error}") from None
    with suppress(InputError):  # what is wrong with the PTX itself can wait
        mistakes += mismatches(parse(source), fields)
    raise InputError(f"{launch}: {in_one_message(mistakes)}; `mmatune draft` can write one from the PTX")


def _mismatch(ptx: Path, source: str, launch: Path, description: Launch) -> str | None:
    """How the launch contradicts the config that a PTX of ours names. Either may be edited on purpose."""
    if (config := config_of(source)) and (found := contradiction(config, source, description)):
        return f"{launch} is not for the config that {ptx} names: {found}"
    return None


def _read_inputs(problem: Problem, paths: Mapping[str, Path], exactly: bool) -> tuple[Operands, list[str]]:
    """The values in the problem's types, and a remark on each file that had some clipped.

    With `exactly`, rounding gets one too: an expected output may have been made from the values as they were.
    """
    operands: Operands = {}
    remarks = []
    for name, path in paths.items():
        require_input(problem, name)
        dtype = problem.tensor(name).dtype
        array = mapped(File.at(str(path)), dtype.name)
        try:
            operands |= as_operands(problem, {name: array})
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        # Bits are exact, or refused.
        is_bits = (problem.weights and dtype in (U4, U8)) or holds_bits(problem.tensor(name), array)
        if not is_bits and (count := dtype.clipped(array)):
            remarks.append(f"in {path.name}, {clipping(count, dtype)}")
        elif (
            exactly
            and not (problem.weights or is_bits)
            and (operands[name].ravel().astype(float) != array.ravel()).any()
        ):
            remarks.append(
                f"{path.name} was rounded to {dtype.name}, as the expected output's inputs must be too"
            )
    return operands, remarks


def _save(output: Output, result: Array) -> None:
    """A .npy file cannot name bf16 or fp8, so those are saved as the float32 that holds them exactly."""
    content = io.BytesIO()
    np.save(content, result if result.dtype.isbuiltin == 1 else result.astype(np.float32))
    output.write(content.getvalue())


def _choose_m(problem: Problem, m: int | None, inputs: Mapping[str, Path]) -> int:
    if m is not None:
        return m
    if problem.m_min and problem.gather and "gather" in inputs:
        return mapped(File.at(str(inputs["gather"])), "s32").size
    if problem.m_min and "a" in inputs:
        shape = mapped(File.at(str(inputs["a"])), problem.a).shape
        return shape[-2] * (problem.gather or 1) if len(shape) > 1 else problem.m_min
    return problem.ms[0]


def _kernel_at(
    ptx: Path, launch: Path | None, m: int | None, inputs: Mapping[str, Path]
) -> tuple[str, Launch, Problem, int]:
    """A folder is read as `load` reads it, and its bucket is chosen as a call's is."""
    if ptx.is_dir() == (launch is not None):
        raise InputError(
            f"{ptx} is a folder, so give no launch"
            if launch
            else f"{ptx} is not a folder; give an export's folder, or a PTX file and then its launch.json, "
            "which `mmatune draft` can write"
        )
    if launch:
        source, description = read_kernel(ptx, launch)
        return source, description, description.problem, _choose_m(description.problem, m, inputs)
    export = read_export(ptx, reassemble=False)
    m = _choose_m(export.problem, m, inputs)
    kernel = export.kernels[export.index(m or export.problem.ms[0])]
    return kernel.ptx, kernel.launch, export.problem, m


def emulate_files(
    ptx: Path,
    launch: Path | None,
    *,
    m: int | None = None,
    strict: bool,
    seed: int,
    ctas: Sequence[tuple[int, int, int]] | None,
    inputs: Mapping[str, Path] | None = None,
    output: Path | None = None,
    output_scales: Path | None = None,
    force: bool = False,
    expected: Path | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> EmulationReport:
    """`inputs` are .npy files for any of the problem's inputs. `output` gets the result, right or wrong."""
    source, description, whole, m = _kernel_at(ptx, launch, m, inputs or {})
    if output_scales and "scale_out" not in description.problem.outputs:
        raise InputError("--output-scales is for a kernel that computes them, with --out-scales block")
    if output and output == output_scales:
        raise InputError("--output and --output-scales name the same file")
    if (output or output_scales) and ctas is not None:
        raise InputError("chosen CTAs write only a part of the result; to save it, run them all")
    if not expected and (rtol, atol) != (None, None):
        raise InputError("--rtol and --atol go with --expected")
    read = (ptx, launch or ptx, expected or ptx, *(inputs or {}).values())
    saved = {
        name: Output(path, _NPY, force, read)
        for name, path in (("c", output), ("scale_out", output_scales))
        if path
    }
    if m == 0:
        for name, file in saved.items():
            spec = with_rows(description.problem.tensor(name), 0)
            empty = np.zeros(spec.logical_shape, spec.dtype.storage)
            _save(file, empty if spec.copies > 1 else empty[0])
        return EmulationReport(True, whole, "M is 0, so nothing is read or launched", None, (), ())
    description = description.at(m)
    problem = description.problem
    given, remarks = _read_inputs(problem, inputs or {}, bool(expected))
    theirs = Expected(mapped(File.at(str(expected)), problem.out), rtol, atol) if expected else None
    try:
        run = emulate(
            source,
            description,
            strict=strict,
            seed=seed,
            inputs=given,
            ctas=ctas,
            expected=theirs,
            diagnose=True,
        )
    except InputError as error:
        raise InputError(f"{ptx}: {with_source(error, source)}") from None
    if launch and not run.ok and (mismatch := _mismatch(ptx, source, launch, description)):
        notice(mismatch)
    for name, values in (("c", run.output), ("scale_out", run.scale_out)):
        if name in saved and values is not None:
            _save(saved[name], values)
    return report_of(run, source, problem, remarks)


def run_files(
    ptx: Path, launch: Path, *, once: bool, seed: int, limit_s: float
) -> Timing | Comparison | Failure:
    """Check a kernel on the card and time it. With `once`, it is only checked, for a profiler."""
    source, description = read_kernel(ptx, launch)
    if mismatch := _mismatch(ptx, source, launch, description):
        # Only a text that is as we wrote it is sure to have the config that it names.
        if is_unchanged(ptx) and not (launch.parent == ptx.parent and is_unchanged(launch)):
            raise InputError(f"{mismatch}; it could hang the card, so try it with `mmatune emulate`")
        notice(mismatch)
    if description.is_in_place:
        raise InputError(
            f"{launch} has a beta and no addend, so the kernel updates C in place, "
            "which only `mmatune emulate` can check"
        )
    device = find_machine().require_device("run")
    assembly = assemble(source, description.arch)
    if not assembly.cubin:
        raise InputError(f"ptxas refuses {ptx}: {assembly.log}")
    kernel = Kernel(source, assembly.cubin, description).at(description.problem.m)
    with Card(device, seed=seed, time_limit_s=limit_s) as card:
        return card.check(kernel, seed) if once else card.measure(kernel)
