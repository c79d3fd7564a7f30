"""The driver calls that a guest needs, in a program whose context and streams are somebody else's."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from cuda.bindings import driver as cu

from mmatune.errors import InputError
from mmatune.runtime import driver
from mmatune.runtime.driver import _call
from mmatune.serve.libraries import LEGACY_STREAM


def current_device() -> int | None:
    """That of this thread's context, if it has one."""
    return int(_call("cuCtxGetDevice")) if int(_call("cuCtxGetCurrent")) else None


class Context:
    """The caller's context on a card, or else the card's primary one, which PyTorch and CuPy use."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        if current_device() == ordinal:
            self._handle = _call("cuCtxGetCurrent")
        else:
            self._handle = _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", ordinal))
        self._number = int(self._handle)

    def enter(self) -> bool:
        """Make it current. True if it was not, and `leave` is due."""
        if int(_call("cuCtxGetCurrent")) == self._number:
            return False
        if current_device() == self.ordinal:
            raise InputError(
                f"the kernel was loaded in another context of GPU {self.ordinal}; load it again in this one"
            )
        _call("cuCtxPushCurrent", self._handle)
        return True

    def leave(self) -> None:
        _call("cuCtxPopCurrent")

    @contextmanager
    def entered(self) -> Iterator[None]:
        pushed = self.enter()
        try:
            yield
        finally:
            if pushed:
                self.leave()


def wait_for_every_stream() -> None:
    _call("cuCtxSynchronize")


def capture_id(stream: int) -> int | None:
    """What is unique to the capture that the stream is under, if any."""
    # The default stream cannot be captured, and to ask about it is an error while some others are.
    if stream == LEGACY_STREAM or not _call("cuStreamIsCapturing", stream):
        return None
    status, state, number, *_ = cu.cuStreamGetCaptureInfo(stream)
    if int(status):
        raise driver.CudaError("cuStreamGetCaptureInfo", int(status))
    if state == cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_INVALIDATED:
        raise InputError("the stream's graph capture has already failed; end it")
    return int(number)


def stream_id(stream: int) -> int:
    """Unlike a handle, it is never used again, and it tells one thread's default stream from another's."""
    return int(_call("cuStreamGetId", stream))


@contextmanager
def beside_capture() -> Iterator[None]:
    """Let this thread allocate, and wait for streams of its own, while a graph is being captured."""
    relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    before = _call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", before)


class OwnStream(driver.Stream):
    def destroy(self) -> None:
        _call("cuStreamDestroy", self.handle)


class Entry(driver.Function):
    """A function that is given its stream at each launch."""

    _stream: int | None = None

    def parameter_sizes(self) -> list[int]:
        """As the cubin has them. The driver marks their end with an error."""
        answers = (cu.cuFuncGetParamInfo(self._function, index) for index in itertools.count())
        return [int(size) for _, _, size in itertools.takewhile(lambda each: not int(each[0]), answers)]

    def launch_on(self, stream: int, arguments: driver.Arguments) -> None:
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        self.launch(arguments)
