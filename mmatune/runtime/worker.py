"""The process that owns the CUDA context. `Card` starts it."""

from multiprocessing.connection import Connection

from mmatune.errors import MmatuneError, ToolError
from mmatune.runtime.bench import Bench, ContextLostError
from mmatune.runtime.child import serve_parent
from mmatune.runtime.driver import CudaError
from mmatune.runtime.protocol import Clusters, FreeBytes, Measure, Overlaps, Race, Request, Run, Start


def serve(connection: Connection) -> None:
    bench: Bench
    while True:
        request: Request = connection.recv()
        answer: object = None
        try:
            match request:
                case Start(device, seed):
                    bench = Bench(device, seed, connection.send)
                case Measure(kernel, best_us):
                    answer = bench.measure(kernel, best_us)
                case Race(problem, kernels, baselines):
                    answer = bench.final(problem, kernels, baselines)
                case Run(kernel, operands):
                    answer = bench.run(kernel, operands)
                case FreeBytes():
                    answer = bench.free_bytes()
                case Overlaps(problem, baselines):
                    answer = bench.overlaps(problem, baselines)
                case Clusters():
                    answer = bench.residency()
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
