"""What the cards went through: said once as it happens, and summed up for each search."""

import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from mmatune.records import Result, Trial
from mmatune.runtime.values import Condition, ConditionKind, Device


class Conditions:
    def __init__(self, tell: Callable[[str], None]) -> None:
        self._tell, self._lock = tell, threading.Lock()
        self._told: set[tuple[int, ConditionKind]] = set()

    def hear(self, device: Device, condition: Condition) -> None:
        with self._lock:
            if (device.ordinal, condition.kind) not in self._told:
                self._told.add((device.ordinal, condition.kind))
                text = f"GPU {device.ordinal}: {condition.detail}"
                self._tell(f"{text}, so times may be off" if condition.spoils else text)


def with_disturbances(result: Result, trials: Iterable[Trial]) -> Result:
    """What disturbed the trials joins the note on what disturbed the final."""
    if not (of_trials := disturbances(trials)):
        return result
    note = "; ".join(filter(None, (result.notes.get("disturbed"), of_trials)))
    return replace(result, notes=result.notes | {"disturbed": note}, disturbed=result.disturbed or "trials")


def disturbances(trials: Iterable[Trial]) -> str:
    """What spoiled their times, if anything did. Findings that differ only in their numbers count as one."""
    alike = defaultdict(list)
    for trial in trials:
        if trial.status == "ok" and trial.detail:
            for finding in trial.detail.split("; "):
                alike[re.sub("[0-9]+", "", finding)].append(finding)
    return "; ".join(f"for {len(findings)} of the trials, {findings[0]}" for findings in alike.values())
