"""Keeps Optuna's remarks on our use of it from the user, and leaves their own settings as they were."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from optuna.exceptions import ExperimentalWarning

_lock = threading.Lock()
_levels: list[int] = []  # as each block that is open found it; searches may run in several threads


@contextmanager
def quietly() -> Iterator[None]:
    """Optuna logs each new study, and some samplers each parameter."""
    logger = logging.getLogger("optuna")
    with _lock:
        _levels.append(logger.level)
        logger.setLevel(max(logger.level, logging.ERROR))
    try:
        yield
    finally:
        with _lock:
            logger.setLevel(_levels.pop())


def experimentally() -> AbstractContextManager[object]:
    """For the features that Optuna marks as experimental."""
    return warnings.catch_warnings(action="ignore", category=ExperimentalWarning)
