"""Turns plans into kernels, on every core, ahead of need."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

from mmatune.codegen import generate
from mmatune.codegen.ptxas import assemble
from mmatune.launch import Kernel
from mmatune.plan import Plan
from mmatune.verify.assembly import PtxasReport, read_report


@dataclass(frozen=True)
class Built:
    """The kernel is fit to run only if the report holds no rejection."""

    kernel: Kernel
    report: PtxasReport


def build(plan: Plan) -> Built:
    ptx = generate(plan)
    assembly = assemble(ptx, plan.gpu.arch)
    return Built(Kernel(ptx, assembly.cubin, plan.launch()), read_report(assembly.log, plan))


class Workshop:
    """Threads are enough: nearly all of the time is spent in ptxas's own processes."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(os.cpu_count())
        self._orders: dict[Plan, Future[Built]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def order(self, plan: Plan) -> None:
        if plan not in self._orders:
            self._orders[plan] = self._pool.submit(build, plan)

    def collect(self, plan: Plan) -> Built:
        self.order(plan)
        return self._orders.pop(plan).result()
