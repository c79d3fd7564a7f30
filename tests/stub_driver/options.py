"""What a test can ask of the stub."""

from typing import Literal

import msgspec

FOLDER_VARIABLE = "STUB_LIBCUDA_FOLDER"
RESULTS_VARIABLE = "STUB_LIBCUDA_RESULTS"

# A plain fault strikes the checked launch; one that ends in "-timed" strikes only inside a graph.
Fault = Literal[
    "fault", "fault-timed",  # a sticky error
    "hang", "hang-timed",
    "crash", "crash-timed",  # the process dies in the driver
    "no-write", "no-write-timed",
    "wrong-last", "wrong-last-timed",  # the last element written is off
    "overrun", "underrun",  # a write just after or just before the output
    "stomp",  # writes over its inputs, and nothing else
    "no-load",  # cuModuleLoadData refuses the cubin
]  # fmt: skip


class Options(msgspec.Struct, forbid_unknown_fields=True):
    """Kernels are numbered from 1, by distinct cubin, in the order in which any process first loads them."""

    faults: dict[int, Fault] = {}
    times_us: dict[int, float] = {}  # without DRAM time; by default 5 to 10, from the cubin's hash
    noise: float = 0.0  # the standard deviation of a replay's time, as a fraction of it
    relaunch: bool = False  # emulate a launch on its own output too, instead of assuming the same result
    # The real 50 MB would have a tiny problem rotate through hundreds of copies.
    l2_bytes: int = 2**17
    memory_bytes: int = 80 * 2**30
    memory_clock_khz: int = 2_619_000
    capability: tuple[int, int] = (9, 0)
    cuda_version: int = 13000
    devices: int = 1
    # What the stub cuBLASLt's heuristic offers, in order: each algorithm's time in µs, or how it goes wrong.
    algorithms: tuple[float | Literal["wrong", "unsupported", "fault"], ...] = (9.0, 7.0, 8.0)
