"""Two searches on one card would slow each other's kernels, so they take turns."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from mmatune.errors import ToolError
from mmatune.runtime.values import Device


@contextlib.contextmanager
def turn_on(device: Device) -> Iterator[None]:
    """Hold the card's lock. The system releases it when its holder dies."""
    path = Path(tempfile.gettempdir(), f"mmatune-gpu-{device.uuid or device.ordinal}.lock")
    try:
        try:
            descriptor = os.open(path, os.O_RDONLY)  # O_CREAT is refused on another user's file in /tmp
        except FileNotFoundError:
            descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o644)
    except OSError as error:
        raise ToolError(f"cannot open the GPU's lock file {path}: {error.strerror}") from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
