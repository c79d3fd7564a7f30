"""Runs PTX text on the CPU, and checks its synchronisation.

`emulate` takes a GEMM and its launch description. `parse`, `GlobalMemory`, `encode_tensor_map` and
`run` take any kernel. Layouts, swizzles and descriptors are derived here from the PTX ISA, and none
of that code is shared with the generator, so that one misreading cannot cancel out. Outside `gemm/`,
nothing imports more of mmatune than its errors, arithmetic, types and numerics.
"""

from mmatune.verify.emulator.findings import Finding, Findings, Schedule
from mmatune.verify.emulator.gemm.emulation import emulate
from mmatune.verify.emulator.gemm.verdict import Emulation
from mmatune.verify.emulator.grid import Budget
from mmatune.verify.emulator.launcher import run
from mmatune.verify.emulator.ptx.parser import parse
from mmatune.verify.emulator.ptx.syntax import Module
from mmatune.verify.emulator.storage.memory import GlobalMemory
from mmatune.verify.emulator.tensor_map import encode_tensor_map

__all__ = [
    "Budget",
    "Emulation",
    "Finding",
    "Findings",
    "GlobalMemory",
    "Module",
    "Schedule",
    "emulate",
    "encode_tensor_map",
    "parse",
    "run",
]
