"""From files and arguments to a workload: each file goes to its reader, and equal problems merge."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import msgspec

from mmatune.errors import InputError
from mmatune.options import ProblemOptions
from mmatune.problem import ACTIVATIONS, RELU, Problem
from mmatune.problem.parsing import problem_from
from mmatune.records import Use, Workload, WorkloadShape
from mmatune.workload.cublaslt import is_cublaslt, scan_cublaslt
from mmatune.workload.cutlass import read_cutlass
from mmatune.workload.cutlass_profiler import is_cutlass_profiler, scan_cutlass_profiler
from mmatune.workload.defaults import options_of, require_takers
from mmatune.workload.files import opened, parse_json
from mmatune.workload.huggingface import checkpoint_or_itself, read_config, read_weights
from mmatune.workload.models.headers import is_weights
from mmatune.workload.rows import Options, Parser, Reading, Row, printable
from mmatune.workload.serving import Serving
from mmatune.workload.table import scan_table
from mmatune.workload.tunableop import is_tunableop, scan_tunableop


def read_workload(
    files: Sequence[Path], shapes: Sequence[str], defaults: Options, serving: Serving
) -> tuple[Workload, Reading]:
    """The rows that make problems, and the reading, which holds the faults of the others."""
    reading = Reading()
    files = list(map(checkpoint_or_itself, files))
    parsers = {path: _scan(path, defaults, serving, reading) for path in dict.fromkeys(files)}
    for path in list(parsers):
        places = len(reading.faults)
        parsers.pop(path)()
        if len(reading.faults) == places:
            raise InputError(f"{printable(str(path))} lists no shapes")
    if (serving.tokens or serving.tp or serving.ep) and not reading.has_model:
        raise InputError("--tokens, --tp and --ep are for a model's config.json, and --shapes names none")
    reading.rows += [Row(Use("", 1, None, f"argument {printable(shape)}"), shape) for shape in shapes]

    merged = _merged(reading, defaults)
    if not any(reading.faults.values()):
        require_takers(reading.rows, defaults)
    return Workload(printable(", ".join(map(str, files))), merged, tuple(reading.notes)), reading


def _merged(reading: Reading, defaults: Options) -> tuple[WorkloadShape, ...]:
    @lru_cache(maxsize=1024)  # most rows differ from some other only in their sizes
    def with_defaults(stated: tuple[tuple[str, Any], ...]) -> ProblemOptions:
        return ProblemOptions(**options_of(dict(stated), defaults))

    uses: dict[Problem, list[Use]] = defaultdict(list)
    for row in reading.rows:
        with reading.at(row.use.where):
            problem = problem_from(row.shape, with_defaults(tuple(row.options.items())))
            uses[_fused(problem, row.activation, reading)].append(row.use)
    return tuple(WorkloadShape(problem, tuple(each)) for problem, each in uses.items())


def _fused(problem: Problem, activation: str | None, reading: Reading) -> Problem:
    if activation is None:
        return problem
    if activation == RELU.name:
        return msgspec.structs.replace(problem, relu=True)
    try:
        fused = msgspec.structs.replace(problem, activation=activation)
    except InputError as error:
        reading.note(f"the MLPs' activation is not fused: {error}")
        return problem
    if ACTIVATIONS[activation].gating == "halves" and problem.b_layout == "row":
        reading.note(
            f"the MLPs' activation is not fused: {activation} would repack a row-major B in every launch"
        )
        return problem
    return fused


def _scan(path: Path, defaults: Options, serving: Serving, reading: Reading) -> Parser:
    if is_weights(path):
        return partial(read_weights, path, defaults, serving, reading)
    with opened(path) as file:
        source = file.source
        if is_cublaslt(file.head):
            return scan_cublaslt(source, file.blocks(), reading)
        if is_tunableop(file.head):
            return scan_tunableop(source, file.lines(), reading)
        if is_cutlass_profiler(file.head):
            return scan_cutlass_profiler(source, file.lines(), reading)
        text = file.text()
    if path.suffix.lower() != ".json" and not text.lstrip().startswith(("{", "[")):
        return scan_table(source, text, reading)
    return partial(_read_json, path, source, text, defaults, serving, reading)


def _read_json(
    path: Path, source: str, text: str, defaults: Options, serving: Serving, reading: Reading
) -> None:
    value = parse_json(source, text)
    if not isinstance(value, list | dict):
        raise InputError(f"{source} is neither a model's config.json nor a list of CUTLASS's problems")
    try:
        if isinstance(value, list):
            reading.count(source, len(value))
            return read_cutlass(source, text, reading)
        return read_config(path, value, defaults, serving, reading)
    except (RecursionError, msgspec.DecodeError) as error:  # a value that parsed may be too deep to quote
        raise InputError(f"{source}: bad JSON: {error}") from None
