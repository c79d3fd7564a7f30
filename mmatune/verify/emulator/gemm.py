"""Runs a GEMM from its launch description and compares the result with float64."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mmatune.errors import InputError
from mmatune.isa.types import TYPES
from mmatune.launch import Launch, Param
from mmatune.problem import Problem
from mmatune.verify.compare import Comparison, compare, random_inputs, stored
from mmatune.verify.emulator.computed import ComputedMatrix
from mmatune.verify.emulator.findings import Finding
from mmatune.verify.emulator.launcher import choose_arch, find_entry, run
from mmatune.verify.emulator.linker import link
from mmatune.verify.emulator.machine import Dim3
from mmatune.verify.emulator.memory import PAGE, Allocation, Array, GlobalMemory
from mmatune.verify.emulator.parser import parse
from mmatune.verify.emulator.scheduler import Budget
from mmatune.verify.emulator.syntax import Variable, bad_ptx
from mmatune.verify.emulator.tensor_map import encode_tensor_map

MAX_PRODUCTS = 2**33  # M * N * K, or the chosen CTAs' share of it
MAX_OUTPUT_ELEMENTS = 2**24  # of a whole launch
MAX_INPUT_BYTES = 2**28  # that are stored
MAX_COMPUTED_K = 2**18  # of larger inputs, whose rows the comparison must hold

Input = Array | ComputedMatrix

_LARGEST_TILE = 256
_MAP_TYPES = {"e4m3": "u8", "e5m2": "u8", "s8": "u8", "tf32": "f32"}


@dataclass(frozen=True)
class Emulation:
    """`comparison` and `output` are None if a fault stopped the run. `written` counts output elements."""

    ok: bool
    faults: tuple[Finding, ...]
    warnings: tuple[Finding, ...]
    comparison: Comparison | None
    output: Array | None
    instructions: int
    written: int = 0
    bank_conflicts: dict[int, int] = field(default_factory=dict)


def emulate(
    ptx: str,
    launch: Launch,
    *,
    strict: bool = False,
    seed: int = 0,
    inputs: tuple[Array, Array] | None = None,
    ctas: Sequence[Dim3] | None = None,
    count_bank_conflicts: bool = False,
    launches: int | None = None,
) -> Emulation:
    """Run a GEMM on random inputs, or on `inputs` (A as MxK, B as KxN), and check what it does.

    With `ctas`, only their clusters run, and only what they wrote is compared. PTX or a launch that
    cannot be run raises InputError. Without `ctas`, the kernel is launched `launches` times in a row: by
    default once, or twice if it has a workspace.
    """
    problem, module = launch.problem, parse(ptx)
    entry = find_entry(module, launch.entry)
    if len(launch.params) != len(entry.params):
        raise bad_ptx(
            entry.line, f"{entry.name} takes {len(entry.params)} parameters, not {len(launch.params)}"
        )
    _check_size(launch, ctas)

    memory = GlobalMemory()
    addresses = {t: memory.allocate(problem.nbytes(t), t.upper(), read_only=t != "c") for t in "abc"}
    if launch.workspace_bytes:
        addresses["workspace"] = memory.allocate(launch.workspace_bytes, "the workspace")
        memory.write(addresses["workspace"], np.zeros(launch.workspace_bytes, np.uint8))
    c = memory.allocation(addresses["c"])

    def launch_on(a: Input, b: Input) -> Emulation:
        for tensor, matrix in (("a", a), ("b", b)):
            if isinstance(matrix, ComputedMatrix):
                memory.allocation(addresses[tensor]).compute = matrix.read
            else:
                memory.write(addresses[tensor], stored(problem, tensor, matrix))
        if ctas is None:
            c.data[:], c.defined[:] = 0xFF, 0  # NaN in every floating-point type
        findings = run(
            module,
            launch.entry,
            grid=launch.grid,
            block=launch.block,
            cluster=launch.cluster,
            shared_bytes=launch.shared_bytes,
            params=[
                _encode(p, v, problem, addresses) for p, v in zip(launch.params, entry.params, strict=True)
            ],
            memory=memory,
            strict=strict,
            arch=launch.arch,
            ctas=ctas,
            count_bank_conflicts=count_bank_conflicts,
            budget=_budget(
                launch, ctas, link(module, entry, choose_arch(module, launch.arch)).uses_tensor_cores
            ),
        )
        comparison, output, written = None, None, 0
        if findings.finished:
            output = c.data[: c.nbytes].view(TYPES[problem.out].storage).reshape(problem.m, problem.n)
            if ctas is None:
                assert isinstance(a, np.ndarray) and isinstance(b, np.ndarray)
                comparison, written = _compare_all(c, output, a, b, problem)
            elif launch.workspace_bytes and not c.pages_written and findings.ok:
                raise InputError(
                    "the chosen CTAs wrote nothing of C, so there is nothing to compare; "
                    "with a workspace, choose all the CTAs that share a tile"
                )
            else:
                comparison, written = _compare_written(c, output, a, b, problem)
        return Emulation(
            findings.ok and comparison is not None and comparison.ok,
            tuple(findings.faults),
            tuple(findings.warnings),
            comparison,
            output,
            findings.instructions,
            written,
            findings.bank_conflicts,
        )

    given = None if inputs is None else _given_inputs(problem, inputs)
    count = 1 if ctas is not None else launches or (2 if launch.workspace_bytes else 1)
    for number in range(1, count):
        # The earlier launches have other inputs, so that nothing which they leave behind is right by luck.
        if not (emulation := launch_on(*random_inputs(problem, seed + number))).ok:
            return _in_launch(emulation, number)
    return _in_launch(launch_on(*(given or _made_inputs(problem, seed))), count)


def _in_launch(emulation: Emulation, number: int) -> Emulation:
    """Say so if it failed only after launches that passed, since the cause is then what they left behind."""
    if emulation.ok or number == 1:
        return emulation
    prefix, comparison = f"in launch {number} on the same workspace, ", emulation.comparison
    if comparison and not comparison.ok:
        comparison = replace(comparison, detail=prefix + comparison.detail)
    faults = tuple(replace(fault, message=prefix + fault.message) for fault in emulation.faults)
    return replace(emulation, faults=faults, comparison=comparison)


def _made_inputs(problem: Problem, seed: int) -> tuple[Input, Input]:
    if _input_bytes(problem) > MAX_INPUT_BYTES:
        return ComputedMatrix(problem, "a", seed), ComputedMatrix(problem, "b", seed)
    return random_inputs(problem, seed)


def _input_bytes(problem: Problem) -> int:
    return problem.nbytes("a") + problem.nbytes("b")


def _running(launch: Launch, ctas: Sequence[Dim3] | None) -> int:
    """The most CTAs that will run."""
    everyone = math.prod(launch.grid)
    return everyone if ctas is None else min(everyone, len(ctas) * math.prod(launch.cluster))


def _check_size(launch: Launch, ctas: Sequence[Dim3] | None) -> None:
    problem, products = launch.problem, launch.problem.m * launch.problem.n * launch.problem.k
    smaller = "describe a launch on a smaller problem"
    limits = [("bytes of workspace", launch.workspace_bytes, MAX_INPUT_BYTES, smaller)]
    if ctas is None:
        advice = f"run single CTAs of it with --cta 0, or {smaller}"
        limits += [
            ("bytes of input", _input_bytes(problem), MAX_INPUT_BYTES, advice),
            ("products", products, MAX_PRODUCTS, advice),
            ("outputs", problem.m * problem.n, MAX_OUTPUT_ELEMENTS, advice),
        ]
    else:
        advice = f"choose fewer CTAs, give a persistent kernel a larger grid, or {smaller}"
        running, everyone = _running(launch, ctas), max(math.prod(launch.grid), 1)
        limits += [
            ("products in the chosen CTAs", products * running // everyone, MAX_PRODUCTS, advice),
            (
                "outputs in the chosen CTAs",
                problem.m * problem.n * running // everyone,
                MAX_OUTPUT_ELEMENTS,
                advice,
            ),
        ]
        if _input_bytes(problem) > MAX_INPUT_BYTES:
            limits.append(("steps of K", problem.k, MAX_COMPUTED_K, smaller))
    for what, amount, limit, remedy in limits:
        if amount > limit:
            raise InputError(
                f"{problem.shape} is too large to emulate: it has {amount} {what}, "
                f"and the limit is {limit}; {remedy}"
            )


def _given_inputs(problem: Problem, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
    def convert(name: str, array: Array, shape: tuple[int, int]) -> Array:
        if array.shape != shape:
            raise InputError(f"{name.upper()} has the shape {array.shape}, where the problem needs {shape}")
        dtype = TYPES[problem.dtype(name)]
        return array if array.dtype == dtype.storage else dtype.encode(array)

    return convert("a", inputs[0], (problem.m, problem.k)), convert("b", inputs[1], (problem.k, problem.n))


def _budget(launch: Launch, ctas: Sequence[Dim3] | None, uses_tensor_cores: bool) -> Budget:
    """Several times what the clumsiest honest kernel would need."""
    problem, everyone, running = launch.problem, math.prod(launch.grid), _running(launch, ctas)
    m, n, k = (-(-extent // _LARGEST_TILE) * _LARGEST_TILE for extent in (problem.m, problem.n, problem.k))
    products = m * n * k * running // everyone + running * _LARGEST_TILE**2 * k // 4
    scalar = 50 * problem.m * problem.n * (1 if uses_tensor_cores else problem.k) * running // everyone
    return Budget(effort=10**6 + 20_000 * running + scalar // 16, products=6 * products)


def _encode(param: Param, declared: Variable, problem: Problem, addresses: dict[str, int]) -> bytes:
    if spec := param.tensor_map:
        dtype = problem.dtype(spec.tensor)
        shape = spec.dims, spec.stride_bytes, spec.box
        try:
            raw = encode_tensor_map(
                addresses[spec.tensor], _MAP_TYPES.get(dtype, dtype), *shape, spec.swizzle
            )
        except InputError as error:
            raise bad_ptx(declared.line, f"{declared.name}: {error}") from None
    elif isinstance(param.u32, int):
        raw = struct.pack("<I", param.u32)
    elif isinstance(param.u64, int):
        raw = struct.pack("<Q", param.u64)
    elif isinstance(param.f32, int | float):
        raw = TYPES["f32"].encode(param.f32).tobytes()
    else:
        raw = struct.pack("<Q", addresses[param.pointer] if param.pointer else 0)
    # C++ passes a struct as an array of bytes: an empty one takes a byte, and one with a map is padded.
    if (
        declared.length is not None
        and not any(raw[declared.size :])
        and (param.tensor_map or declared.size < 16)
    ):
        return raw[: declared.size].ljust(declared.size, b"\0")
    return raw


def _compare_all(
    c: Allocation, output: Array, a: Array, b: Array, problem: Problem
) -> tuple[Comparison, int]:
    written = c.defined[: c.nbytes].reshape(problem.m, problem.n, -1).all(axis=2)
    comparison = compare(output, a, b, problem)
    if not written.all():
        row, column = np.unravel_index(np.argmin(written), written.shape)
        missing = f"{np.count_nonzero(~written)} of {written.size} elements were never written"
        comparison = Comparison(False, comparison.rel_error, f"{missing}, the first at [{row}, {column}]")
    return comparison, int(np.count_nonzero(written))


def _take(matrix: Input, indices: Array, axis: int) -> Array:
    """`numpy.take` would first copy the whole of a transposed matrix."""
    if isinstance(matrix, ComputedMatrix):
        return matrix.take(indices, axis)
    return np.asarray(matrix[:, indices] if axis else matrix[indices])


def _compare_written(
    c: Allocation, output: Array, a: Input, b: Input, problem: Problem
) -> tuple[Comparison, int]:
    """Compare rectangles: the rows in which the same columns were written go together."""
    size = output.itemsize
    pieces = [
        np.flatnonzero(c.defined[page * PAGE : (page + 1) * PAGE : size]) + page * PAGE // size
        for page in sorted(c.pages_written)
    ]
    if not pieces:
        return Comparison(False, math.nan, "the chosen CTAs wrote nothing"), 0
    rows, columns = np.divmod(np.concatenate(pieces), problem.n)
    distinct, starts = np.unique(rows, return_index=True)
    rectangles: dict[bytes, list[int]] = {}
    for row, part in zip(distinct.tolist(), np.split(columns, starts[1:]), strict=True):
        rectangles.setdefault(part.tobytes(), []).append(row)
    worst = 0.0
    for key, chosen in rectangles.items():
        part = np.frombuffer(key, columns.dtype)
        down = np.array(chosen)
        result = compare(output[np.ix_(down, part)], _take(a, down, 0), _take(b, part, 1), problem)
        if not result.ok:
            where = f"counting from [{chosen[0]}, {part[0]}]"
            return Comparison(False, result.rel_error, f"{where}, {result.detail}"), len(rows)
        worst = max(worst, result.rel_error)
    return Comparison(True, worst, f"all {len(rows)} elements written match float64"), len(rows)
