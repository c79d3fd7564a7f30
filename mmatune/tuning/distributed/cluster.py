"""Workers on a Ray cluster. No other module imports Ray."""

import contextlib
import importlib
import logging
import os
import pickle
import socket
import sys
import threading
from collections.abc import Iterable, Iterator
from queue import SimpleQueue
from typing import Any, TextIO, cast
from urllib.parse import urlsplit

from mmatune.errors import InputError, ToolError
from mmatune.runtime.machine import code_digest
from mmatune.tuning.distributed.messages import LostError, Report
from mmatune.tuning.distributed.worker import work
from mmatune.verify.tensors import File

_ANSWER_LIMIT_S = 5
_INPUT_LIMIT_BYTES = 2**28
# HTTP/2's opening words and an empty SETTINGS frame. A gRPC server answers with a frame of the same type.
_PREFACE, _SETTINGS = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0", b"\4"


class Cluster:
    def __init__(self, ray: Any) -> None:
        self._ray, self._actor = ray, ray.remote(_actor_class())
        resources = ray.cluster_resources()
        self.gpus, self.cpus = int(resources.get("GPU", 0)), int(resources.get("CPU", 0))

    def link(self, *, gpu: bool) -> "RayLink":
        """To a new worker, which has a GPU to itself, or else a CPU."""
        return RayLink(self._ray, self._actor.options(num_gpus=int(gpu), num_cpus=int(not gpu)).remote())


@contextlib.contextmanager
def connected(address: str) -> Iterator[Cluster]:
    endpoint = None if address == "auto" else _endpoint(address)
    try:
        ray = importlib.import_module("ray")
    except ImportError:
        raise ToolError("--ray needs Ray: pip install 'mmatune[ray]'") from None
    if ray.is_initialized():
        raise InputError("this process is already connected to Ray; call ray.shutdown() first")
    if endpoint:
        _require_answer(address, endpoint)
    with contextlib.redirect_stdout(cast(TextIO, _OwnOutput())):
        _join(ray, address)
        try:
            yield Cluster(ray)
        finally:
            with contextlib.redirect_stdout(sys.stderr):  # it prints the repeats that it held back
                ray.shutdown()


class _OwnOutput:
    """Ray's threads print a worker's death on standard output, which may be meant for JSON alone."""

    def __init__(self) -> None:
        self._stream, self._thread = sys.stdout, threading.current_thread()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream if threading.current_thread() is self._thread else sys.stderr, name)


def _join(ray: Any, address: str) -> None:
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:  # Ray has no common base for them
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        raise ToolError(
            f"cannot join the Ray cluster at {address}: {error}{cause}; "
            "HOST:PORT works on a node of the cluster, and ray://HOST:10001 elsewhere"
        ) from None


def _endpoint(address: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.scheme in ("", "ray") and parts.hostname and parts.port and not parts.path:
            return parts.hostname, parts.port
    raise InputError(f"--ray is {address!r}; give HOST:PORT, ray://HOST:PORT or auto")


def _require_answer(address: str, endpoint: tuple[str, int]) -> None:
    """Ray itself would go on trying for minutes."""
    try:
        with socket.create_connection(endpoint, _ANSWER_LIMIT_S) as server:
            if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
                return
            server.sendall(_PREFACE)
            if server.recv(9)[3:4] != _SETTINGS:
                raise ToolError(f"what answers at {address} is not Ray; its head's port is usually 6379")
    except (OSError, UnicodeError) as error:
        raise ToolError(f"no Ray cluster answers at {address}: {error}") from None


def packed_inputs(inputs: Iterable[str | None]) -> dict[str, list[tuple[str, bytes]]]:
    """The files of `--inputs A.npy,B.npy`, to travel to the workers."""
    packed = {}
    for given in {each for each in inputs if each and "," in each}:
        files = [File.at(name.strip()) for name in given.split(",")]
        if (size := sum(file.size for file in files)) > _INPUT_LIMIT_BYTES:
            raise InputError(
                f"--inputs has {size:,} bytes, and --ray sends at most {_INPUT_LIMIT_BYTES:,} to each worker; "
                "give fewer rows"
            )
        packed[given] = [(file.path.name, file.path.read_bytes()) for file in files]
    return packed


class RayLink:
    def __init__(self, ray: Any, actor: Any) -> None:
        self._ray, self._actor, self._checked = ray, actor, False
        self.name = "a Ray worker"

    def exchange(self, message: object) -> Report:
        try:
            if not self._checked:
                place, digest = self._ray.get(self._actor.identify.remote())
                self.name, self._checked = f"the Ray worker on {place}", True
                if digest != code_digest("."):
                    raise ToolError(
                        f"its mmatune is not this one (code {code_digest('.')} here, and {digest} there); "
                        "install the same on every node"
                    )
            report: Report = pickle.loads(self._ray.get(self._actor.exchange.remote(pickle.dumps(message))))
        except self._ray.exceptions.RayError as error:
            raise LostError(str(error).strip().partition("\n")[0]) from None
        return report

    def kill(self) -> None:
        self._ray.kill(self._actor)

    close = kill


class Mailbox:
    """Ray calls an actor, but `work` calls out. So it runs in a thread, behind two queues."""

    def __init__(self) -> None:
        self._in: SimpleQueue[Any] = SimpleQueue()
        self._out: SimpleQueue[Report] = SimpleQueue()
        threading.Thread(target=lambda: work(self._in.get(), self._ask), daemon=True).start()

    def _ask(self, report: Report) -> Any:
        self._out.put(report)
        return self._in.get()

    def exchange(self, message: bytes) -> bytes:
        self._in.put(pickle.loads(message))
        return pickle.dumps(self._out.get())


def _actor_class() -> type:
    """A local class travels by value, so it can answer on a node whose mmatune is missing or is another."""

    class Worker:
        def identify(self) -> tuple[str, str]:
            gpu = os.environ.get("CUDA_VISIBLE_DEVICES")
            place = socket.gethostname() + (f", GPU {gpu}" if gpu else "")
            try:
                from mmatune.runtime.machine import code_digest
                from mmatune.tuning.distributed.cluster import Mailbox
            except ImportError as error:
                return place, f"none ({error})"
            self._mailbox = Mailbox()
            return place, code_digest(".")

        def exchange(self, message: bytes) -> bytes:
            return self._mailbox.exchange(message)

    return Worker
