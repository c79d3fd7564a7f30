"""Programmatic dependent launch: the grid before this one runs on until a `griddepcontrol.wait`.

Unless that grid is the launch's own repacking, nothing says what it touches, so it is taken to use every buffer.
"""

from collections.abc import Collection

import numpy as np

from mmatune.verify.emulator.findings import KernelFaultError
from mmatune.verify.emulator.lanes import WIDTH
from mmatune.verify.emulator.storage.memory import Array
from mmatune.verify.emulator.sync.shadow import Access


class PreviousGrid:
    """The grid before, as one cluster knows it."""

    def __init__(self, threads: int, buffers: Collection[str] | None) -> None:
        self._buffers = buffers
        self._waits = np.zeros(threads, np.int64)  # the event of each thread's first wait
        self._informed = np.zeros((threads // WIDTH, WIDTH), np.bool_)  # those ordered after any wait

    def wait(self, threads: Array, events: Array) -> None:
        self._waits[threads] = np.where(self._waits[threads], self._waits[threads], events)
        self._informed.reshape(-1)[threads] = True

    def check(self, access: Access, buffer: str) -> None:
        if self._buffers is not None and buffer not in self._buffers:
            return
        if access.non_coherent:
            raise KernelFaultError(
                "non-coherent",
                f"this non-coherent read needs {buffer} to be constant from the kernel's start, and in a "
                "programmatic launch the kernel before may still write it; ptxas may even move the read above "
                "griddepcontrol.wait, so use a plain ld.global",
            )
        informed = self._informed[access.clocks.thread[0] // WIDTH]
        if informed[access.lanes].all():
            return
        if not access.clocks.knows(access.lanes, self._waits[self._waits != 0][None]).any(axis=1).all():
            raise KernelFaultError(
                "grid-dependency",
                f"no griddepcontrol.wait is ordered before this {access.verb} of {buffer}, which in a "
                "programmatic launch the kernel before may still be using",
            )
        informed[access.lanes] = True
