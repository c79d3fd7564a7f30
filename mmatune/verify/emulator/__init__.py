"""Runs PTX text on the CPU, and checks its synchronisation."""

from mmatune.verify.emulator.findings import Finding, Findings
from mmatune.verify.emulator.memory import GlobalMemory
from mmatune.verify.emulator.parser import parse
from mmatune.verify.emulator.syntax import Module
from mmatune.verify.emulator.tensor_map import encode_tensor_map

__all__ = ["Finding", "Findings", "GlobalMemory", "Module", "encode_tensor_map", "parse"]
