"""What a Triton kernel calls its parameters."""

import keyword
from collections.abc import Iterable
from typing import NamedTuple

from mmatune.errors import InputError
from mmatune.export.triton.layouts import TritonConfig

PROMOTION = "MAX_NUM_IMPRECISE_ACC"  # the fifth name, where one is needed and none is given
_OPTIONS = ("num_warps", "num_stages", "num_ctas")


class Naming(NamedTuple):
    """`imprecise_acc` is there if the kernel takes `max_num_imprecise_acc` as a parameter."""

    m: str
    n: str
    k: str
    group: str
    imprecise_acc: str | None = None

    def kwargs(self, config: TritonConfig) -> dict[str, int | None]:
        values = config.m, config.n, config.k, config.group, config.imprecise_acc
        return {name: value for name, value in zip(self, values, strict=True) if name}

    def covering(self, configs: Iterable[TritonConfig]) -> "Naming":
        """Triton refuses a config that has a name which the kernel lacks, so a promotion cannot be lost unseen."""
        is_needed = any(config.imprecise_acc for config in configs)
        return self._replace(imprecise_acc=self.imprecise_acc or PROMOTION) if is_needed else self


VLLM = Naming("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M")
NAMINGS = {"vllm": VLLM, "inductor": Naming("BLOCK_M", "BLOCK_N", "BLOCK_K", "GROUP_M"), "tutorial": VLLM}


def options(config: TritonConfig) -> dict[str, int]:
    """The arguments of `triton.Config` that have the same names for every kernel."""
    return dict(zip(_OPTIONS, (config.warps, config.stages, config.ctas), strict=True))


def parse_naming(text: str) -> Naming:
    if known := NAMINGS.get(text.strip().lower()):
        return known
    names = [name.strip() for name in text.split(",")]
    usable = {n for n in names if n.isidentifier() and not keyword.iskeyword(n) and n not in _OPTIONS}
    if len(names) not in (4, 5) or len(usable) < len(names) or PROMOTION in names[:4]:
        raise InputError(
            f"unknown naming {text!r}; use {', '.join(NAMINGS)}, or your kernel's own names for M, N, K, "
            "the group and perhaps max_num_imprecise_acc, as in BM,BN,BK,GROUP,PROMOTE"
        )
    return Naming(*names)
