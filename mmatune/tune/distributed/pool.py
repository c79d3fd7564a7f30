"""The hands that there are: hiring them, hearing them, and letting them go."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import Self

from mmatune.errors import ToolError
from mmatune.runtime.footprint import NoRoomError
from mmatune.tune.distributed.messages import Hire, Link, LostError, Ready, Report

_START_LIMIT_S = 180
_STRAGGLER_S = 30  # a GPU that another job holds may never come, so the rest wait no longer for it
_LEAVE_S = 10
_STOP = object()

Event = Report | Exception


class Hand:
    """A thread waits on each, so that the foreman waits on none. `ready` is what it said when it joined."""

    def __init__(self, connect: Callable[[], Link], inbox: SimpleQueue[tuple["Hand", Event]]) -> None:
        self.connect, self.link = connect, connect()
        self.ready: Ready | None = None
        self.replacement = False
        self._outbox: SimpleQueue[object] = SimpleQueue()
        self.thread = threading.Thread(target=self._carry, args=[inbox], daemon=True)
        self.thread.start()

    def send(self, message: object) -> None:
        self._outbox.put(message)

    def dismiss(self) -> None:
        self.send(_STOP)
        self.link.kill()

    def _carry(self, inbox: SimpleQueue[tuple["Hand", Event]]) -> None:
        while (message := self._outbox.get()) is not _STOP:
            try:
                inbox.put((self, self.link.exchange(message)))
            except Exception as error:
                inbox.put((self, error))


class Crew:
    """Every hand that is `ready` has a card of one model, or none has a card."""

    def __init__(
        self, hire: Hire, connects: Sequence[Callable[[], Link]], tell: Callable[[str], None]
    ) -> None:
        self._hire, self._connects, self._tell = hire, connects, tell
        self._inbox: SimpleQueue[tuple[Hand, Event]] = SimpleQueue()
        self._everyone: list[Hand] = []
        self._hands: list[Hand] = []
        self._last_trouble, self._parked = "", 0
        self.model: Ready

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for hand in self._everyone:
            hand.dismiss()
        deadline = time.monotonic() + _LEAVE_S
        for hand in self._everyone:
            hand.thread.join(max(deadline - time.monotonic(), 0))
            hand.link.close()

    @property
    def ready(self) -> list[Hand]:
        return [hand for hand in self._hands if hand.ready]

    def muster(self) -> None:
        """Start the hands, and keep those with the commonest model of card."""
        for connect in self._connects:
            self._add(connect)
        answers: dict[Hand, Event] = {}
        greetings: list[Ready] = []
        for_predictions = any(card.device is None for card in self._hire.cards)
        deadline = time.monotonic() + _START_LIMIT_S
        while len(answers) < len(self._hands):
            try:
                hand, event = self._inbox.get(timeout=max(deadline - time.monotonic(), 0))
            except Empty:
                break
            answers[hand] = event
            if isinstance(subject := _subject(event), Ready):
                greetings.append(subject)
                if subject.machine.device or for_predictions:  # one with the wrong card is no reason to start
                    deadline = min(deadline, time.monotonic() + _STRAGGLER_S)
        measuring = [each for each in greetings if each.machine.device]
        for refusal in () if measuring else map(_subject, answers.values()):
            if isinstance(refusal, NoRoomError):
                raise refusal
        if not greetings:
            troubles = (
                f"{hand.link.name} cannot be used: {_subject(event)}" for hand, event in answers.items()
            )
            raise ToolError(
                next(troubles, f"no worker started in {_START_LIMIT_S} s; are all the GPUs taken?")
            )
        counts = Counter(map(_kind, greetings))
        self.model = max(measuring or greetings, key=lambda each: (counts[_kind(each)], _kind(each)))
        for hand, event in answers.items():
            self._greet(hand, event)

    def listen(self) -> tuple[Hand, Event] | None:
        """The next word from a hand that is ready. None means that a new one has tried to join."""
        try:
            if not self._hands:
                raise Empty
            hand, event = self._inbox.get(timeout=None if self.ready else _START_LIMIT_S)
        except Empty:
            raise ToolError(
                f"no worker is left; {self._last_trouble}. Finished trials are saved, and the same command resumes"
            ) from None
        if hand not in self._hands:
            return None
        if hand.ready:
            return hand, event
        self._greet(hand, event)
        return None

    def dismiss(self, hand: Hand) -> None:
        self._hands.remove(hand)
        hand.dismiss()

    def lose(self, hand: Hand, error: Exception) -> None:
        """One that died is replaced. One that says that it cannot go on, for a lost card perhaps, is not."""
        self._leave_out(hand, error)
        if isinstance(error, LostError):
            self._add(hand.connect).replacement = True

    def _add(self, connect: Callable[[], Link]) -> Hand:
        hand = Hand(connect, self._inbox)
        self._everyone.append(hand)
        self._hands.append(hand)
        hand.send(self._hire)
        return hand

    def _greet(self, hand: Hand, event: Event) -> None:
        subject = _subject(event)
        for text in event.notices if isinstance(event, Report) else ():
            self._tell(text)
        if isinstance(subject, Ready) and _kind(subject) == _kind(self.model):
            hand.ready = subject
            return
        if isinstance(subject, Ready):
            card = subject.machine.device
            subject = (
                f"cards of different models are never pooled, and it has {card.name}"
                if card
                else subject.machine.why_predicted
            )
        # A replacement may land on a GPU that was left out. It stays there, so that the next lands elsewhere.
        again = (
            hand.replacement and not isinstance(subject, LostError) and len(self._connects) > self._parked + 1
        )
        self._leave_out(hand, subject, park=again)
        if again:
            self._parked += 1
            self._add(hand.connect).replacement = True

    def _leave_out(self, hand: Hand, why: object, *, park: bool = False) -> None:
        self._last_trouble = (
            f"{hand.link.name} {'was lost' if isinstance(why, LostError) else 'is left out'}: {why}"
        )
        self._tell(self._last_trouble)
        self._hands.remove(hand)
        if not park:
            hand.dismiss()


def _subject(event: Event) -> object:
    return event.subject if isinstance(event, Report) else event


def _kind(ready: Ready) -> str:
    return str(ready.machine.device.model if ready.machine.device else ready.machine.gpu)
