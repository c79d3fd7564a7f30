"""The cuBLASLt baseline: its heuristic's candidates, through NVIDIA's nvmath bindings."""

import contextlib
import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmatune.isa.types import FP8
from mmatune.problem import Problem
from mmatune.runtime import driver
from mmatune.runtime.buffers import Slot
from mmatune.runtime.contenders import Candidate, UnavailableError, first_line
from mmatune.runtime.cublas import unequal_work
from mmatune.runtime.workspace import Workspace

WORKSPACE_BYTES = 32 * 2**20
CANDIDATES = 16

_DATA_TYPES = {"f32": 0, "f16": 2, "bf16": 14, "e4m3": 28, "e5m2": 29}  # cudaDataType
_COMPUTE_32F = 68  # cublasComputeType_t
_ALPHA, _BETA = np.ones(1, np.float32), np.zeros(1, np.float32)


def import_bindings() -> Any:
    try:
        return importlib.import_module("nvmath.bindings.cublasLt")
    except ModuleNotFoundError as error:
        hint = "install it with `pip install 'mmatune[cublaslt]'`"
        raise UnavailableError(f"the cuBLASLt baseline needs nvmath-python ({error}); {hint}") from None
    except (ImportError, OSError) as error:
        raise UnavailableError(f"nvmath cannot be imported: {error}") from None


class CublasLt:
    """A menu of the algorithms that the heuristic ranks highest. They share one workspace.

    The library is column-major, and a row-major C is a column-major C^T = B^T x A^T. So B goes first, and
    each matrix is described as it lies in memory: its contiguous extent is its rows.
    """

    def __init__(self, problem: Problem, stream: driver.Stream) -> None:
        if reason := unequal_work(problem):
            raise UnavailableError(reason)
        self._lt = lt = import_bindings()
        self._stream = int(stream.handle)
        with contextlib.ExitStack() as cleanup, self._refusals():
            version = lt.get_version()
            self._handle = lt.create()
            cleanup.callback(lt.destroy, self._handle)
            self._operation, self._layouts, preference = describe(lt, problem, cleanup)
            algorithms = self._heuristic(preference)
            self.candidates = [
                Candidate(f"heuristic rank {rank}, {self._settings(algo)}", _Algorithm(self, algo))
                for rank, algo in enumerate(algorithms, 1)
            ]
            self._workspace = Workspace(WORKSPACE_BYTES, stream)
            cleanup.callback(self._workspace.free)
            self._cleanup = cleanup.pop_all()
        sums = "no fast accumulation" if problem.a in FP8 else "f32 accumulation"
        self.description = (
            f"{version // 10000}.{version // 100 % 100}.{version % 100}, {sums}, "
            f"split-K sums in f32, {WORKSPACE_BYTES // 2**20} MiB of workspace"
        )

    def _heuristic(self, preference: int) -> list[Any]:
        results, count = np.zeros(CANDIDATES, self._lt.matmul_heuristic_result_dtype), np.zeros(1, np.int32)
        a, b, c = self._layouts
        self._lt.matmul_algo_get_heuristic(
            self._handle, self._operation, b, a, c, c, preference,
            CANDIDATES, results.ctypes.data, count.ctypes.data,
        )  # fmt: skip
        return [results["algo"][i : i + 1].copy() for i in range(count[0]) if results["state"][i] == 0]

    def _settings(self, algo: Any) -> str:
        lt = self._lt

        def read(name: str) -> int:
            attribute = lt.MatmulAlgoConfigAttribute[name]
            value = np.zeros(1, lt.get_matmul_algo_config_attribute_dtype(attribute))
            written = np.zeros(1, np.uint64)
            lt.matmul_algo_config_get_attribute(
                algo.ctypes.data, attribute, value.ctypes.data, value.nbytes, written.ctypes.data
            )
            return int(value[0])

        try:
            number, tile, splits = read("ID"), read("TILE_ID"), read("SPLITK_NUM")
        except lt.cuBLASLtError as error:  # a label is not worth losing the candidate for
            return f"settings unknown ({first_line(error)})"
        names = {int(member): member.name.removeprefix("TILE_").lower() for member in lt.MatmulTile}
        return f"algorithm {number}, tile {names.get(tile, tile)} (NxM), split-K {splits}"

    def multiply(self, algo: Any, slot: Slot) -> None:
        a, b, c = self._layouts
        with self._refusals():
            self._lt.matmul(
                self._handle, self._operation,
                _ALPHA.ctypes.data, slot.b, b, slot.a, a,
                _BETA.ctypes.data, slot.c, c, slot.c, c,
                algo.ctypes.data, self._workspace.address, self._workspace.nbytes, self._stream,
            )  # fmt: skip

    @contextlib.contextmanager
    def _refusals(self) -> Iterator[None]:
        try:
            yield
        except self._lt.cuBLASLtError as error:
            raise UnavailableError(f"cuBLASLt refused: {first_line(error)}") from None
        except (RuntimeError, OSError) as error:  # the bindings load the library on first use
            raise UnavailableError(f"cuBLASLt cannot be loaded: {first_line(error)}") from None

    def close(self) -> None:
        self._cleanup.close()


def describe(lt: Any, problem: Problem, cleanup: contextlib.ExitStack) -> tuple[int, list[int], int]:
    """The operation, the layouts of A, B and C, and the heuristic's limits. None of it needs a card."""

    def put(kind: str, handle: int, attribute: int, value: int) -> None:
        buffer = np.array([value], getattr(lt, f"get_matmul_{kind}_attribute_dtype")(attribute))
        getattr(lt, f"matmul_{kind}_set_attribute")(handle, attribute, buffer.ctypes.data, buffer.nbytes)

    operation = lt.matmul_desc_create(_COMPUTE_32F, _DATA_TYPES["f32"])
    cleanup.callback(lt.matmul_desc_destroy, operation)
    put("desc", operation, lt.MatmulDescAttribute.TRANSA, problem.b_layout == "col")
    put("desc", operation, lt.MatmulDescAttribute.TRANSB, problem.a_layout == "col")
    # The defaults are right for fp8: scales of 1, and no fast accumulation.

    layouts = []
    for tensor in "abc":
        outer, inner = problem.stored_shape(tensor)
        layouts.append(lt.matrix_layout_create(_DATA_TYPES[problem.dtype(tensor)], inner, outer, inner))
        cleanup.callback(lt.matrix_layout_destroy, layouts[-1])

    preference = lt.matmul_preference_create()
    cleanup.callback(lt.matmul_preference_destroy, preference)
    limit = lt.MatmulPreferenceAttribute
    put("preference", preference, limit.MAX_WORKSPACE_BYTES, WORKSPACE_BYTES)
    if problem.out != "f32":  # the other schemes add split-K partial sums in the output's type
        put("preference", preference, limit.REDUCTION_SCHEME_MASK, lt.ReductionScheme.COMPUTE_TYPE)
    return operation, layouts, preference


@dataclass(frozen=True)
class _Algorithm:
    """A contender. The menu owns all that it uses."""

    menu: CublasLt
    algo: Any
    workspace = None

    def enqueue(self, slot: Slot) -> None:
        self.menu.multiply(self.algo, slot)

    def close(self) -> None:
        pass
