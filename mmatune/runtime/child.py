"""Processes of our own that talk over a private socket, and end with their parent."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

from mmatune.errors import ToolError

# The driver has to take a hung kernel off the card before the process can end.
_EXIT_LIMIT_S = 120
# Their products are small, and BLAS's threads stall while ptxas keeps every core busy.
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


class Child:
    """Runs a module that calls `serve_parent`. `title` is what messages call it."""

    def __init__(self, module: str, title: str) -> None:
        self._title = title
        python_path = os.pathsep.join(str(path or ".") for path in sys.path)
        ours, theirs = socket.socketpair()
        try:
            self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), str(os.getpid())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                env=os.environ | ONE_THREAD | {"PYTHONPATH": python_path},
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
        except OSError as error:
            ours.close()
            raise ToolError(f"{title} cannot start: {error}") from None
        finally:
            theirs.close()
        self.connection = Connection(ours.detach())

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def last_words(self) -> str:
        """How it ended, once its socket has closed."""
        code = self._wait()
        ending = f"died of a signal ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        self._output.seek(0)
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        return f"{self._title} {ending}" + (f": {lines[-1]}" if lines else "")

    def _wait(self) -> int:
        try:
            return self._process.wait(_EXIT_LIMIT_S)
        except subprocess.TimeoutExpired:
            raise ToolError(f"{self._title} (process {self._process.pid}) is stuck in the driver") from None

    def kill(self) -> None:
        """Safe while another thread waits on the socket, which then finds it closed."""
        self._process.kill()

    def close(self) -> None:
        """It holds nothing that needs saving, and the driver frees what a dead process held."""
        self.kill()
        self.connection.close()
        self._output.close()
        self._wait()


def serve_parent(serve: Callable[[Connection], None]) -> None:
    descriptor, parent = map(int, sys.argv[1:])
    threading.Thread(target=_die_with, args=[parent], daemon=True).start()
    try:
        serve(Connection(descriptor))
    except (EOFError, ConnectionError):
        os._exit(0)  # the parent has gone


def _die_with(parent: int) -> None:
    """A closed socket goes unnoticed while a kernel hangs, so a thread watches the parent.

    Linux's own parent-death signal will not do: it fires when the thread that started us ends.
    """
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)
