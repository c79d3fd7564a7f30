"""Turns plans into kernels, on every core, ahead of need."""

import hashlib
import os
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from mmatune.codegen import generate
from mmatune.launch import Kernel
from mmatune.plan import Plan
from mmatune.records import Trial
from mmatune.toolchain.ptxas import assemble
from mmatune.verify.assembly import PtxasReport, read_report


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


class CompilerPool(ThreadPoolExecutor):
    """Threads are enough: nearly all of the time is spent in ptxas's own processes."""

    def __init__(self) -> None:
        super().__init__(os.cpu_count())
        self._orders: dict[Plan, Future[Built]] = {}

    def __exit__(self, *_: object) -> None:
        self.shutdown(cancel_futures=True)

    def order(self, *plans: Plan) -> None:
        for plan in plans:
            if plan not in self._orders:
                self._orders[plan] = self.submit(build, plan)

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
