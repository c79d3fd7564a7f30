"""Which of this machine's cards `--devices` means."""

import re
from collections.abc import Callable

from mmatune.errors import InputError
from mmatune.isa.gpus import is_kind_of
from mmatune.runtime.device import probe, probe_all
from mmatune.runtime.machine import Machine, describe, why_unusable
from mmatune.runtime.values import Device


def choose_cards(machine: Machine, devices: str, tell: Callable[[str], None]) -> list[Machine]:
    """One machine for each card, all of one model. With predicted times, just `machine`."""
    ordinals = _ordinals(devices)
    if machine.predict or not (machine.device or ordinals):
        tell(f"--devices has no effect, since times are predicted: {machine.why_predicted}")
        return [machine]
    if ordinals:
        cards = _listed(machine, ordinals)
    else:
        model, present = machine.require_device("--devices").model, probe_all()
        cards = [card for card in present if card.model == model]
        if others := [card for card in present if card not in cards]:
            left_out = ", ".join(map(_name, others))
            tell(f"cards of different models are never pooled, so these are left out: {left_out}")
    tell(f"using GPU {', '.join(str(card.ordinal) for card in cards)} ({cards[0].name})")
    return [Machine(describe(card), card) for card in cards]


def _ordinals(devices: str) -> list[int]:
    """None are listed for `all`."""
    if devices.strip().lower() == "all":
        return []
    if not re.fullmatch(r" *[0-9]{1,4} *(, *[0-9]{1,4} *)*", devices):
        raise InputError(f"--devices is {devices!r}; give all, or the cards' ordinals, such as 0,2")
    return list(dict.fromkeys(map(int, devices.split(","))))


def _listed(machine: Machine, ordinals: list[int]) -> list[Device]:
    first, *rest = cards = [probe(ordinal) for ordinal in ordinals]
    if other := next((card for card in rest if card.model != first.model), None):
        raise InputError(
            f"cards of different models are never pooled: {_name(first)} and {_name(other)}; "
            "run a search on each"
        )
    if machine.wanted and not is_kind_of(describe(first).name, machine.wanted):
        raise InputError(f"--gpu asks for {machine.wanted}, and --devices for {_name(first)}")
    if reason := why_unusable(first):
        raise InputError(f"GPU {first.ordinal} cannot be used: {reason}")
    return cards


def _name(card: Device) -> str:
    return f"GPU {card.ordinal} ({card.name}, {card.sm_count} SMs)"
