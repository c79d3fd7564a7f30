"""Ctrl-C, kept to the moments at which stopping loses nothing."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self, TypeVar

_Result = TypeVar("_Result")

STATUS = 130
_GRACE_S = 3  # for cleaning up after one Ctrl-C, before another is heeded


class Interrupts:
    """Inside this context Ctrl-C only sets `asked`, except in work that is done `stoppably`."""

    def __init__(self) -> None:
        self.asked = False
        self._heeded_from: float | None = None

    def __enter__(self) -> Self:
        is_usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        self._installed = is_usual and threading.current_thread() is threading.main_thread()
        if self._installed:
            signal.signal(signal.SIGINT, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        if self._installed:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _on_signal(self, *_: object) -> None:
        self.asked = True
        if self._heeded_from is not None and time.monotonic() >= self._heeded_from:
            self._heeded_from = time.monotonic() + _GRACE_S
            raise KeyboardInterrupt

    def check(self) -> None:
        """Stop now if that was asked and is not under way: the signal was held back, or a library swallowed it."""
        if self.asked and not isinstance(sys.exception(), KeyboardInterrupt):
            self._heeded_from = time.monotonic() + _GRACE_S
            raise KeyboardInterrupt

    def stoppably(self, work: Callable[[], _Result]) -> _Result | None:
        """Ctrl-C ends the work. It reaches our tools too, so an error that follows it is only its echo."""
        try:
            self._heeded_from = 0.0
            self.check()
            return work()
        except KeyboardInterrupt:
            self.asked = True
        except Exception:
            if not self.asked:
                raise
        finally:
            self._heeded_from = None
        return None

    @contextmanager
    def held(self) -> Iterator[None]:
        """Within that work, a step that is finished first."""
        before, self._heeded_from = self._heeded_from, None
        try:
            yield
        finally:
            self._heeded_from = before
        self.check()
