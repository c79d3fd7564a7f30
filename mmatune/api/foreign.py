"""Running a kernel from its files, whoever made it: in the emulator, or on the card."""

from collections.abc import Sequence
from pathlib import Path

from mmatune.api.machine import find_machine
from mmatune.codegen.ptxas import assemble
from mmatune.errors import InputError
from mmatune.launch import Kernel, Launch, parse_launch
from mmatune.records import EmulationReport, Remark
from mmatune.runtime.card import Card
from mmatune.runtime.values import Failure, Timing
from mmatune.verify.compare import Comparison, compare, random_inputs
from mmatune.verify.emulator import emulate

MAX_FILE_BYTES = 2**24


def _read(path: Path) -> str:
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
    source, description = _read(ptx), _read(launch)
    try:
        return source, parse_launch(description)
    except InputError as error:
        raise InputError(f"{launch}: {error}") from None


def emulate_files(
    ptx: Path, launch: Path, *, strict: bool, seed: int, ctas: Sequence[tuple[int, int, int]] | None
) -> EmulationReport:
    source, description = read_kernel(ptx, launch)
    try:
        run = emulate(source, description, strict=strict, seed=seed, ctas=ctas)
    except InputError as error:
        raise InputError(f"{ptx}: {error}") from None
    faults, warnings = (
        tuple(Remark(f.kind, f.line, f.message) for f in found) for found in (run.faults, run.warnings)
    )
    if run.comparison is None:
        return EmulationReport(
            False, description.problem, "a fault stopped the kernel", None, faults, warnings
        )
    detail = run.comparison.detail + (", but the kernel has a fault" if run.comparison.ok and faults else "")
    return EmulationReport(run.ok, description.problem, detail, run.comparison.rel_error, faults, warnings)


def run_files(
    ptx: Path, launch: Path, *, once: bool, seed: int, limit_s: float
) -> Timing | Comparison | Failure:
    """Check a kernel on the card and time it. With `once`, it is launched a single time, for a profiler."""
    source, description = read_kernel(ptx, launch)
    device = find_machine().require_device("run")
    assembly = assemble(source, description.arch)
    if not assembly.cubin:
        raise InputError(f"ptxas refuses {ptx}: {assembly.log}")
    kernel = Kernel(source, assembly.cubin, description)
    with Card(device, seed=seed, time_limit_s=limit_s) as card:
        return check_on_card(card, kernel, seed) if once else card.measure(kernel)


def check_on_card(card: Card, kernel: Kernel, seed: int = 0) -> Comparison | Failure:
    """One launch, with every element compared."""
    a, b = random_inputs(kernel.launch.problem, seed)
    output = card.run(kernel, a, b)
    return output if isinstance(output, Failure) else compare(output, a, b, kernel.launch.problem)
