"""A launch's block of arguments. The driver copies it at each launch, so one is kept and rewritten."""

import struct
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial

from mmatune.launch import Param, TensorMap
from mmatune.problem import Problem
from mmatune.runtime import driver

_ADDRESS = struct.Struct("Q")
_KEPT_MAPS = 1024  # of each parameter: enough for one kernel to serve every layer of a model


class Block(driver.Arguments):
    def __init__(self, params: Sequence[Param], problem: Problem) -> None:
        values = [driver.aligned_bytes(driver.TENSOR_MAP_BYTES) if p.tensor_map else p.scalar for p in params]
        super().__init__(values)
        self.sizes = [value.nbytes for value in values]
        self._slots: list[tuple[str, memoryview, Callable[[int], bytes]]] = []
        for param, value in zip(params, values, strict=True):
            encode: Callable[[int], bytes] = _ADDRESS.pack
            if tensor_map := param.tensor_map:
                encode = lru_cache(_KEPT_MAPS)(partial(_encoded, tensor_map, tensor_map.dtype(problem)))
            if param.buffer:
                self._slots.append((param.buffer, value.data.cast("B"), encode))
        self._written = [0] * len(self._slots)

    def point_to(self, addresses: Mapping[str, int]) -> None:
        for index, (name, value, encode) in enumerate(self._slots):
            if (address := addresses[name]) != self._written[index]:
                value[:] = encode(address)
                self._written[index] = address


def _encoded(tensor_map: TensorMap, dtype: str, address: int) -> bytes:
    return driver.encode_tensor_map(tensor_map, dtype, address).tobytes()
