"""Verdicts from what ptxas reported. It calls a spill or a serialised wgmma "info", and exits 0."""

import re
from dataclasses import dataclass

from mmatune.plan import Plan
from mmatune.plan.base import ENTRY
from mmatune.records import Rejection

_SERIALISED = range(7510, 7515)


@dataclass(frozen=True)
class PtxasReport:
    registers: int | None
    spill_bytes: int
    rejection: Rejection | None


def read_report(log: str, plan: Plan) -> PtxasReport:
    # A module may hold a repacking entry too, whose lines come before or after the kernel's.
    used = re.search(r"Used (\d+) registers", log.rpartition(f"Function properties for {ENTRY}")[2])
    registers = int(used[1]) if used else None
    spill_bytes = sum(int(n) for n in re.findall(r"(\d+) bytes spill stores", log))
    return PtxasReport(registers, spill_bytes, _verdict(log, plan, registers, spill_bytes))


def _verdict(log: str, plan: Plan, registers: int | None, spill_bytes: int) -> Rejection | None:
    if registers is None or re.search(r"\b(error|fatal)\s+:", log):
        return Rejection("ptxas_error", " ".join(log.split())[:300])
    if spill_bytes:
        return Rejection("spills", f"ptxas spills {spill_bytes} B a thread")
    if remark := re.search(r"\(C(75\d\d)\).*", log):
        return Rejection("serialised_wgmma" if int(remark[1]) in _SERIALISED else "ptxas_remark", remark[0])
    if plan.registers.moved and registers != plan.registers.entry:
        return Rejection(
            "register_pool",
            f"setmaxnreg counts on {plan.registers.entry} registers at entry, and ptxas gave {registers}",
        )
    return None
