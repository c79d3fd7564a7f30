"""Turns plans into kernels, on every core, ahead of need."""

import hashlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self, TypeVar

import msgspec
from msgspec.structs import replace

from mmatune.codegen import generate
from mmatune.launch import Kernel
from mmatune.plan import Plan
from mmatune.records import Trial
from mmatune.toolchain.ptxas import assemble
from mmatune.verify.assembly import PtxasReport, read_report

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Built:
    """The kernel is fit to run only if the report holds no rejection."""

    kernel: Kernel
    report: PtxasReport

    @property
    def binary(self) -> str:
        """Equal for kernels whose SASS and launch are the same, whatever knobs they came from."""
        return hashlib.sha256(self.kernel.cubin + msgspec.json.encode(self.kernel.launch)).hexdigest()[:16]


def build(plan: Plan) -> Built:
    ptx = generate(plan)
    assembly = assemble(ptx, plan.gpu.arch)
    return Built(Kernel(ptx, assembly.cubin, plan.launch()), read_report(assembly.log, plan))


def failed(trial: Trial, reason: str, detail: str) -> Trial:
    return replace(
        trial, status="failed", reason=reason, detail=detail, time_us=None, spread_us=None, reused=False
    )


class CompilerPool:
    """Threads are enough: nearly all of the time is spent in ptxas's own processes."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(os.cpu_count())
        self._orders: dict[Plan, Future[Built]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def each(self, function: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
        """For other work that waits on a tool."""
        return list(self._pool.map(function, items))

    def order(self, plan: Plan) -> None:
        if plan not in self._orders:
            self._orders[plan] = self._pool.submit(build, plan)

    def collect(self, plan: Plan) -> Built:
        self.order(plan)
        return self._orders.pop(plan).result()

    def assemble(self, plan: Plan, trial: Trial) -> tuple[Trial, Kernel]:
        """The plan's trial with ptxas's figures and verdict, and its kernel."""
        built = self.collect(plan)
        report = built.report
        trial = replace(
            trial, registers=report.registers, spill_bytes=report.spill_bytes, binary=built.binary
        )
        if report.rejection:
            trial = failed(trial, report.rejection.rule, report.rejection.detail)
        return trial, built.kernel
