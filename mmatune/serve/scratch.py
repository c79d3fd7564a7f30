"""The workspace and the packed copies. Launches that might run at the same time never share them."""

from collections.abc import Mapping

from mmatune.arithmetic import round_up
from mmatune.errors import ToolError
from mmatune.runtime import driver
from mmatune.serve import cuda

MOST_STREAMS = 64
_ALIGNMENT = 256


class Scratch:
    """One set for each stream, and one for each stream of each capture: a graph may be replayed anywhere."""

    def __init__(self, sizes: Mapping[str, int], own: driver.Stream) -> None:
        self._sizes, self._own = sizes, own
        self._offsets: dict[str, int] = {}
        self.nbytes = 0
        for name, nbytes in sizes.items():
            self._offsets[name] = self.nbytes
            self.nbytes += round_up(nbytes, _ALIGNMENT)
        self._of_streams: dict[int, int] = {}
        self._of_graphs: dict[tuple[int, int], int] = {}

    def addresses(self, stream: int) -> dict[str, int]:
        if (capture := cuda.capture_id(stream)) is not None:
            if not (start := self._of_graphs.get((capture, stream))):
                start = self._of_graphs[capture, stream] = self._allocate()
        elif not (start := self._of_streams.get(key := cuda.stream_id(stream))):
            if len(self._of_streams) == MOST_STREAMS:  # nothing tells us when a stream is destroyed
                cuda.wait_for_every_stream()
                while self._of_streams:
                    driver.free(self._of_streams.popitem()[1])
            start = self._of_streams[key] = self._allocate()
        return {name: start + offset for name, offset in self._offsets.items()}

    def _allocate(self) -> int:
        """The workspace is zeroed on a stream of our own, so that a graph holds only what was timed."""
        with cuda.beside_capture():
            try:
                start = driver.allocate(self.nbytes)
            except driver.CudaError as error:
                raise ToolError(
                    f"the kernel needs {self.nbytes:,} bytes of scratch memory: {error}"
                ) from None
            if "workspace" in self._sizes:
                self._own.fill(start + self._offsets["workspace"], 0, self._sizes["workspace"])
                self._own.wait()
        return start

    def free(self) -> None:
        for start in (*self._of_streams.values(), *self._of_graphs.values()):
            driver.free(start)
