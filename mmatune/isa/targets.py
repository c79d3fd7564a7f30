"""An architecture, from the user's name for it or for a card."""

import re

from mmatune.errors import InputError
from mmatune.isa.gpus import GPUS, find_gpu
from mmatune.isa.instructions import ARCHS, arch_version


def parse_arch(text: str) -> str:
    name = text.strip().lower()
    if gpu := find_gpu(name):
        return gpu.arch
    if not re.fullmatch(r"sm_[0-9]{2,3}[af]?", name) or arch_version(name) < arch_version(ARCHS[0]):
        raise InputError(
            f"unknown architecture {text!r}; use {', '.join(ARCHS)}, another from {ARCHS[0]} on, "
            f"or a card: {', '.join(GPUS)}"
        )
    return "sm_90a" if name == "sm_90" else name
