"""`mmatune.tune`: one search, from Python's values instead of the command line's words."""

import math
import operator
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import numpy as np

from mmatune.config import Pins, check_pins, parse_pins
from mmatune.errors import InputError
from mmatune.export import write_bundle
from mmatune.launch import Kernel
from mmatune.problem import Problem, parse_problem
from mmatune.records import Result
from mmatune.runtime.machine import find_machine
from mmatune.tune.intents import intending
from mmatune.tune.job import Budget, Job
from mmatune.tune.request import SearchRequest
from mmatune.tune.search import run_search
from mmatune.tune.tuner import open_tuner

if TYPE_CHECKING:
    from mmatune.serve import Gemm

PathName = str | os.PathLike[str]

# As on the command line, so that either can resume, report and export the other's searches.
DEFAULT_DB = Path("results/mmatune.db")
DEFAULT_TRIALS = 200


class ProblemOptions(TypedDict, total=False):
    """As the command line's options of the same names. A type is given as `dtype` is."""

    b_dtype: object
    acc: object
    out_dtype: object
    a_layout: str
    b_layout: str
    alpha: float
    beta: float
    bias: bool
    relu: bool
    lda: int | None
    ldb: int | None
    ldd: int | None
    batch: int
    scales: str


@dataclass(frozen=True)
class Tuned:
    """A search's winner. `result` is what `best.json` holds; its time is a prediction unless it is `measured`."""

    result: Result
    _kernel: Kernel = field(repr=False)

    def export(self, folder: PathName, *, force: bool = False) -> Path:
        """Write the bundle, and return its folder. Only with `force` does it replace files that are not ours."""
        path = _path("the folder", folder)
        write_bundle(path, self.result, self._kernel, force=_flag("force", force))
        return path

    def load(self, *, device: int | None = None) -> "Gemm":
        """As `mmatune.load` of its bundle."""
        from mmatune.serve import Gemm

        return Gemm(self.result, self._kernel, device)

    def __repr__(self) -> str:
        result = self.result
        time = f"{result.time_us:g} us {'measured' if result.measured else 'predicted'}"
        return f"<Tuned {result.problem} for {result.target.gpu}: {time}, {result.config}>"


def tune(
    shape: str | Sequence[int],
    dtype: object = "bf16",
    *,
    gpu: str | None = None,
    pins: str | Mapping[str, object] | None = None,
    trials: int | None = None,
    seconds: float | None = None,
    max_error: float | None = None,
    inputs: str | tuple[PathName, PathName] | None = None,
    seed: int = 0,
    db: PathName | None = DEFAULT_DB,
    predict: bool = False,
    cublas: bool = True,
    pdl: bool | None = None,
    **options: Unpack[ProblemOptions],
) -> Tuned:
    """Search for the fastest kernel for one problem, as `mmatune search` does, and print nothing.

    `shape` is "MxNxK" or (m, n, k). `dtype` is a name, or a type of PyTorch or numpy. The same call
    again resumes from `db`; with None, nothing is kept. With no GPU, times are predicted.
    """
    problem, budget = _problem(shape, dtype, options), _budget(trials, seconds)
    max_error = None if max_error is None else _real("max_error", max_error)
    knobs, data, pdl = _pins(pins), _inputs(inputs), None if pdl is None else _flag("pdl", pdl)
    if not 0 <= (seed := _whole("seed", seed)) < 2**63:
        raise InputError(f"seed is {seed}; it must be from 0 to 2^63 - 1")
    machine = find_machine(None if gpu is None else _text("gpu", gpu), predict=_flag("predict", predict))
    with ExitStack() as stack:
        if db is not None:
            stack.enter_context(intending(_path("db", db), [problem], machine.gpu.name))
        request = SearchRequest(problem, machine.gpu, knobs, max_error, data, pdl).feasible()
        if db is None:
            db = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mmatune-")), "trials.db")
        tuner = stack.enter_context(open_tuner([machine], _database(db), seed=seed))
        tuner.require_room([problem])
        won = run_search(tuner, Job(request, budget, _flag("cublas", cublas)))
    return Tuned(won.result, won.kernels[0])


def _problem(shape: Any, dtype: object, options: Mapping[str, object]) -> Problem:
    if not isinstance(shape, str):
        if not isinstance(shape, Sequence | np.ndarray) or len(shape) != 3:
            raise InputError(f'bad shape {shape!r}; give "MxNxK" or (m, n, k)')
        shape = "x".join(str(_whole(name, extent)) for name, extent in zip("MNK", shape, strict=True))
    if unknown := [name for name in options if name not in _READERS]:
        raise InputError(
            f"tune has no argument {unknown[0]!r}; a problem's options are {', '.join(_READERS)}"
        )
    read: dict[str, Any] = {n: _READERS[n](n, value) for n, value in options.items() if value is not None}
    return parse_problem(shape, _type_name("dtype", dtype), **read)


def _budget(trials: int | None, seconds: float | None) -> Budget:
    trials = None if trials is None else _whole("trials", trials)
    seconds = None if seconds is None else _real("seconds", seconds)
    for name, value in (("trials", trials), ("seconds", seconds)):
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{name} is {value}; it must be a positive number")
    return Budget(DEFAULT_TRIALS if trials is None and seconds is None else trials, seconds)


def _pins(pins: object) -> Pins:
    if isinstance(pins, Mapping):
        return check_pins({str(knob): value for knob, value in pins.items()})
    if pins is not None and not isinstance(pins, str):
        raise InputError(f'pins is {pins!r}; write them as "stages=4 tile=128x256x64", or as a dict')
    return parse_pins([pins] if pins else [])


def _inputs(inputs: object) -> str | None:
    if inputs is None or isinstance(inputs, str):
        return inputs
    if not isinstance(inputs, tuple | list) or len(inputs) != 2:
        raise InputError('inputs must be "normal", "uniform", or the paths of two .npy files')
    return ",".join(str(_path("each of inputs", path)) for path in inputs)


def _database(db: PathName) -> Path:
    """The default database's folder is made on first use. A mistyped one is not."""
    if (path := _path("db", db)) == DEFAULT_DB:
        try:
            path.parent.mkdir(exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make the folder of {path}: {error.strerror}; give db=") from None
    return path


def _type_name(name: str, dtype: Any) -> str:
    if isinstance(dtype, str) or type(dtype).__module__ == "torch":
        return str(dtype)
    if isinstance(dtype, np.dtype | type):
        return str(np.dtype(dtype).name)
    raise InputError(f"{name} is {dtype!r}; it must be a type's name, or a type of PyTorch or numpy")


def _whole(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise InputError(f"{name} is {value!r}; it must be a whole number")
    return operator.index(value)


def _real(name: str, value: object) -> float:
    if not isinstance(value, Real):
        raise InputError(f"{name} is {value!r}; it must be a number")
    return float(value)


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} is a {type(value).__name__}; it must be True or False")
    return bool(value)


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} is {value!r}; it must be a name")
    return value


def _path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{name} must be a path, not a {type(value).__name__}")
    return Path(value)


_READERS = {
    "b_dtype": _type_name, "acc": _type_name, "out_dtype": _type_name, "a_layout": _text, "b_layout": _text,
    "alpha": _real, "beta": _real, "bias": _flag, "relu": _flag,
    "lda": _whole, "ldb": _whole, "ldd": _whole, "batch": _whole, "scales": _text,
}  # fmt: skip
