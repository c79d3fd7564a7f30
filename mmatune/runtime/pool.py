"""Several cards of one model behind the handle of one."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from mmatune.errors import ToolError
from mmatune.isa.gpus import Residency
from mmatune.launch import Kernel
from mmatune.problem import Problem
from mmatune.runtime.card import Card
from mmatune.runtime.footprint import NoRoomError
from mmatune.runtime.values import Condition, Device, Failure, Final, Timing

_Answer = TypeVar("_Answer")


class Pool(Card):
    """A measurement, or a whole final, goes to the card that has been idle for longest.

    A card that cannot be used any more is left out, `tell` hears of it, and the call is made again on another.
    So is one that has run short of memory, unless it is the last.
    """

    def __init__(
        self,
        devices: Sequence[Device],
        *,
        seed: int,
        time_limit_s: float,
        on_condition: Callable[[Device, Condition], None],
        tell: Callable[[str], None],
    ) -> None:
        super().__init__(devices[0], seed=seed, time_limit_s=time_limit_s, on_condition=on_condition)
        new_card = partial(Card, seed=seed, time_limit_s=time_limit_s, on_condition=on_condition)
        self._all = list(map(new_card, devices))
        self._usable, self._idle = list(self._all), list(self._all)
        self._change, self._tell = threading.Condition(), tell
        self._last_loss: Exception = ToolError("no card is left")

    def close(self) -> None:
        for card in self._all:
            card.close()
        super().close()

    def abandon(self) -> None:
        for card in self._all:
            card.abandon()
        super().abandon()

    def residency(self) -> tuple[Residency, ...]:
        """The least of any card, since chips of one model differ in their GPCs."""
        least: dict[tuple[int, int], Residency] = {}
        for answer in sorted(each for answers in self._on_each(Card.residency) for each in answers):
            least.setdefault(answer[:2], answer)
        return tuple(least.values())

    def overlaps(self, problem: Problem, baselines: Sequence[str]) -> bool:
        return self._on_any(lambda card: card.overlaps(problem, baselines))

    def measure(self, kernel: Kernel, *, best_us: float | None = None) -> Timing | Failure:
        return self._on_any(lambda card: card.measure(kernel, best_us=best_us))

    def final(self, kernels: Sequence[Kernel], *, baselines: Sequence[str] = ()) -> Final:
        def final_on(card: Card) -> Final:
            final = card.final(kernels, baselines=baselines)
            final.notes["card"] = f"the whole final ran on GPU {card.device.ordinal}"
            return final

        return self._on_any(final_on)

    def require_room(self, problems: Sequence[Problem]) -> None:
        self._on_each(lambda card: card.require_room(problems))

    def _on_each(self, call: Callable[[Card], _Answer]) -> list[_Answer]:
        """A card that cannot be used, or has no room, is left out, unless it is the last."""
        cards = list(self._usable)
        with ThreadPoolExecutor(len(cards)) as threads:  # each takes a while to start
            checks = {card: threads.submit(call, card) for card in cards}
        refusals = {card: error for card, check in checks.items() if (error := check.exception())}
        for card, error in refusals.items():
            if len(refusals) == len(cards) or not isinstance(error, ToolError | NoRoomError):
                raise error
            self._leave_out(card, error)
        return [check.result() for card, check in checks.items() if card not in refusals]

    def _on_any(self, call: Callable[[Card], _Answer]) -> _Answer:
        while True:
            with self._change:
                self._change.wait_for(lambda: self._idle or not self._usable)
                if not self._usable:
                    raise self._last_loss
                card = self._idle.pop(0)
            try:
                return call(card)
            except (ToolError, NoRoomError) as error:
                self._leave_out(card, error)
            finally:
                with self._change:
                    if card in self._usable:
                        self._idle.append(card)
                    self._change.notify_all()

    def _leave_out(self, card: Card, error: Exception) -> None:
        with self._change:
            if isinstance(error, NoRoomError) and self._usable == [card]:
                raise error  # a smaller problem may still fit
            self._usable.remove(card)
            self._idle = [each for each in self._idle if each is not card]
            self._last_loss = error
        card.close()
        if self._usable and not self._abandoned:
            self._tell(f"GPU {card.device.ordinal} is left out, and the other cards go on: {error}")
