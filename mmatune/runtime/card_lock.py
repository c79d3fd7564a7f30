"""Two searches on one card would slow each other's kernels, so each holds its lock while it runs any."""

import contextlib
import fcntl
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from mmatune.errors import ToolError
from mmatune.runtime.values import Device


@contextlib.contextmanager
def locked(device: Device) -> Iterator[None]:
    """Hold the card's lock. The system releases it when its holder dies."""
    descriptor = _open(_path(device, "lock"))
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def register_worker(device: Device) -> None:
    """Be counted among the card's mmatune workers for as long as this process lives."""
    for number in itertools.count():
        descriptor = _open(_path(device, f"{number}.seat"))
        if _try_lock(descriptor):
            return
        os.close(descriptor)


def count_workers(device: Device) -> int:
    """How many mmatune workers, of any search, are on the card. The caller is one."""
    taken = 0
    for path in itertools.takewhile(Path.exists, (_path(device, f"{n}.seat") for n in itertools.count())):
        descriptor = _open(path)
        taken += not _try_lock(descriptor)
        os.close(descriptor)
    return max(taken, 1)


def _path(device: Device, suffix: str) -> Path:
    return Path(tempfile.gettempdir(), f"mmatune-gpu-{device.uuid or device.ordinal}.{suffix}")


def _open(path: Path) -> int:
    try:
        try:
            return os.open(path, os.O_RDONLY)  # O_CREAT is refused on another user's file in /tmp
        except FileNotFoundError:
            return os.open(path, os.O_RDONLY | os.O_CREAT, 0o644)
    except OSError as error:
        raise ToolError(f"cannot open the GPU's lock file {path}: {error.strerror}") from None


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
