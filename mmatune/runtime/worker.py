"""The process that owns the CUDA context. `Card` starts it."""

from collections.abc import Callable
from multiprocessing.connection import Connection

from mmatune.errors import MmatuneError, ToolError
from mmatune.runtime import checking, measuring
from mmatune.runtime.baselines import choosing
from mmatune.runtime.child import serve_parent
from mmatune.runtime.driver import CudaError
from mmatune.runtime.harness import ContextLostError, Harness
from mmatune.runtime.protocol import Job, Request

_JOBS: dict[Job, Callable[..., object]] = {
    "measure": measuring.measure,
    "final": measuring.final,
    "run": checking.run,
    "overlaps": choosing.overlaps,
    "residency": Harness.residency,
    "free_bytes": Harness.free_bytes,
}


def serve(connection: Connection) -> None:
    while True:
        request: Request = connection.recv()
        job, arguments = request
        answer: object = None
        try:
            if job == "start":
                device, seed = arguments
                harness = Harness(device, seed, connection.send)
            else:
                answer = _JOBS[job](harness, *arguments)
        except ContextLostError as error:
            answer = error.lost
        except MmatuneError as error:
            answer = error
        except CudaError as error:
            answer = ToolError(f"the GPU cannot be used: {error}")
        except MemoryError as error:
            answer = ToolError(f"the host ran out of memory for the problem's data: {error}")
        except Exception as error:  # a fault of ours must not be recorded as the candidate's
            answer = ToolError(f"the GPU worker failed: {type(error).__name__}: {error}")
        connection.send(answer)


if __name__ == "__main__":
    serve_parent(serve)
