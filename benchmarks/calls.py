"""What a loaded kernel's call costs the host, on the stub driver, against the goal.

python -m benchmarks.calls

The time inside the stub is taken out, and each array hands over a capsule that was made beforehand. What is left
is mmatune's own, with that of the CUDA bindings. A real driver's launch and a real library's export add to it.
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tests.stub_driver import Stub, build

GOAL_US = 50
CALLS, SETS = 8192, 32


class Stopwatch:
    def __init__(self) -> None:
        self.others_ns = 0

    def leaving_out(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **options: Any) -> Any:
            started = time.perf_counter_ns()
            result = function(*arguments, **options)
            self.others_ns += time.perf_counter_ns() - started
            return result

        return timed

    def median_us(self, kernel: Callable[..., Any], calls: list[dict[str, Any]]) -> float:
        """Of the best round, since other processes disturb the rest."""
        times = []
        for arguments in calls:
            started, self.others_ns = time.perf_counter_ns(), 0
            kernel(**arguments)
            times.append(time.perf_counter_ns() - started - self.others_ns)
        rounds = [times[start : start + SETS] for start in range(0, len(times), SETS)]
        return min(map(statistics.median, rounds)) / 1000


def ready(array: Any) -> Any:
    capsule = array.__dlpack__(stream=-1, max_version=(1, 0))
    array.__dlpack__ = lambda **_: capsule
    return array


def measure(folder: Path) -> int:
    import mmatune
    from mmatune.runtime import driver
    from tests.kernels import plan_for
    from tests.serve.bundles import MMA, WGMMA, bundle_for
    from tests.serve.producer import new_stream, put
    from tests.stub_driver import api, guest

    watch = Stopwatch()
    api.gpu.log = lambda *_, **__: None
    guest.around("cuLaunchKernelEx", lambda *_: 0)
    for name in ("cuCtxGetCurrent", "cuStreamIsCapturing", "cuStreamGetId", "cuTensorMapEncodeTiled"):
        guest.around(name, watch.leaving_out(lambda inner, *arguments: inner(*arguments)))
    driver.initialise()
    driver.enter_context(0)
    plans = {
        "three tensor maps": plan_for(WGMMA, "24x16x40"),
        "a bias, a repacking and a workspace": plan_for(f"{MMA} split_k=2", "9x8x67", bias=True),
    }
    stream, worst = new_stream(), 0.0
    for label, plan in plans.items():
        kernel = mmatune.load(bundle_for(plan, folder))
        names = {"out": "c"} | {name: name for name in plan.problem.inputs}
        sets = [
            {name: ready(put(plan.problem, tensor)) for name, tensor in names.items()} | {"stream": stream}
            for _ in range(SETS)
        ]
        new, same, turns = (
            watch.median_us(kernel, calls) for calls in (sets, sets[:1] * CALLS, sets * (CALLS // SETS))
        )
        print(
            f"{label}: {same:.0f} us on the same arrays, {turns:.0f} on {SETS} sets in turn, {new:.0f} on new ones"
        )
        worst = max(worst, same, turns)
    print("the goal is met" if worst < GOAL_US else "THE GOAL IS MISSED")
    return int(worst >= GOAL_US)


def main() -> int:
    if sys.argv[1:]:
        return measure(Path(sys.argv[1]))
    if not (compiler := shutil.which("cc")):
        sys.exit("the stub driver needs a C compiler")
    with tempfile.TemporaryDirectory() as name:
        stub = Stub(build(compiler, Path(name)), Path(name))
        command = [sys.executable, "-m", "benchmarks.calls", f"{name}/bundle"]
        return subprocess.run(command, env=stub.env | {"XDG_CACHE_HOME": name}).returncode


if __name__ == "__main__":
    sys.exit(main())
