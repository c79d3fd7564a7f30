"""The tests' field cases at full size, searches killed at random, and a database of 100,000 trials.

python -m benchmarks.field_cases [NAME...]

It needs the `dev` extra and a C compiler. The card is the stub driver, whose times are synthetic.
"""

import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import chdir
from pathlib import Path

import numpy as np

from mmatune.codegen import generate
from mmatune.isa.types import TYPES
from mmatune.problem import parse_problem
from mmatune.runtime.card import Card
from mmatune.runtime.values import Timing
from mmatune.store import Store
from mmatune.verify.compare import Reference
from mmatune.verify.emulator import emulate
from mmatune.verify.summation import Summation
from tests.cli import TINY, result_of, spawn
from tests.field_cases import test_database as database
from tests.field_cases.kernels import BF16, E4M3, TINY_M, exact_on_small_integers, passes, promotion_error
from tests.kernels import kernel_for, plan_for, random_inputs
from tests.runtime.broken import HANG, IDLE, with_body
from tests.store.test_database import execute
from tests.stub_driver import Stub, build

SEARCH = ["search", "64x32x128", *TINY, "--no-cublas", "--json", "--kernel-limit", 120]
LARGE = "instr=64x128x16 tile=128x128x64 warps=8x1 stages=2"


def new_stub(**options):
    folder = Path(tempfile.mkdtemp(dir=Path.cwd()))
    (folder / "card").mkdir()
    stub = Stub(build(shutil.which("cc"), folder), folder / "card")
    stub.configure(**options)
    return stub


def open_card(stub):
    os.environ.update(stub.variables)
    return Card(stub.probe(), time_limit_s=900)


def indexing():
    plan = plan_for(LARGE, "65600x32768x64")
    run = emulate(generate(plan), plan.launch(plan.units), strict=True, ctas=[(plan.units - 1, 0, 0)])
    assert run.ok and run.output[-1, -1] != 0
    return "the last tile is right"


def promotion():
    kernel = "instr=64x128x32 tile=128x128x{} warps=8x1 stages=3 promote_k={}"
    errors = [
        promotion_error(kernel.format(*knobs), "128x128x16384", "e4m3", "h100")
        for knobs in ((256, 128), (128, 384), (128, "never"))
    ]
    assert errors == sorted(errors)
    return "errors of {:.1e} at 128, {:.1e} at 384 and {:.1e} with never".format(*errors)


def tiny_m():
    plans = [
        plan_for(settings, f"{m}x256x256", dtype)
        for dtype, kernels in (("bf16", BF16), ("e4m3", E4M3))
        for settings in kernels.values()
        for m in TINY_M
    ]
    assert all(passes(plan).written == plan.problem.m * 256 for plan in plans)
    return f"{len(plans)} kernels are right, and store nothing outside the output"


def race():
    plan = plan_for(LARGE, "2048x2048x8200", "f16", out_dtype="f32")
    outputs = {exact_on_small_integers(plan, 128, [(127, 0, 0)]).tobytes() for _ in range(4)}
    assert (plan.consumers, len(outputs)) == (2, 1)
    return "a CTA's two tiles are exact and identical in 4 launches, with no race"


def stale_output():
    good = kernel_for(plan_for(shape="64x32x128"))
    with open_card(new_stub()) as card:
        assert isinstance(card.measure(good), Timing)
        assert "never written" in card.measure(with_body(good, IDLE)).detail
    for settings in BF16.values():
        passes(plan_for(f"{settings} split_k=4", "64x64x4096"), launches=2)
    return "the empty kernel fails; both launches are right in every family"


def tolerance():
    problem = parse_problem("64x64x32768", "f16")
    a, b = random_inputs(problem, 0)
    x, y = a.astype(np.float64), b.T.astype(np.float64)
    verdicts = []
    for ks, split in (np.s_[:], None), (np.s_[::-1], 4096), (np.s_[64:], None):
        sums = Summation("sm_90a", "mma", "f16", "f16", "f32", None, split).product(x[:, ks], y[:, ks])
        verdicts.append(Reference(a, b, problem).compare(TYPES["f16"].encode(sums)).ok)
    assert verdicts == [True, True, False]
    return "both orders pass, and the short sum fails"


def sticky_error():
    for fault in "fault", "fault-timed":
        stub = new_stub(faults={3: fault})
        arguments = [*SEARCH, "--db", fault, "--trials", 10]
        spawn(stub.env, *arguments)
        loads = len(stub.log("cuModuleLoadData"))
        assert result_of(spawn(stub.env, *arguments))["trials"]["new"] == 0
        assert len(stub.log("cuModuleLoadData")) == loads > 0
        rows = execute(fault, "select status from trials where status in ('ok', 'failed') order by id")
        assert [status for (status,) in rows] == ["ok", "ok", "failed", *["ok"] * 7]
    return "only trial 3 of 10 fails, and a resume loads no kernel"


def hang():
    good = kernel_for(plan_for(shape="64x32x128"))
    with open_card(new_stub()) as card:
        card.time_limit_s = 5
        assert card.measure(with_body(good, HANG)).kind == "timeout"
        card.time_limit_s = 120
        assert isinstance(card.measure(good), Timing)
    return "a timeout, and the next kernel is timed"


def warm_cache():
    stub = new_stub(l2_bytes=50 * 2**20, times_us={1: 1.0})
    kernel = kernel_for(
        plan_for("instr=64x16x16 tile=256x16x128 warps=8x1 stages=2 swap=yes", "16x4096x4096")
    )
    with open_card(stub) as card:
        final = card.final([kernel])
        floor_us = 1e6 * kernel.launch.problem.total_bytes / card.device.dram_bytes_per_s
    assert final.timings[0].time_us >= floor_us and "normal" in final.notes["data"]
    return f"{final.timings[0].time_us:.1f} synthetic µs, over a floor of {floor_us:.1f}; data: {final.notes['data']}"


def another_card():
    stub, arguments = new_stub(), [*map(str, SEARCH), "--trials", "2", "--db", "t.db"]
    run = "import mmatune.runtime.machine as m, mmatune.cli; {}; mmatune.cli.main()"
    changes = [
        ("H100", "pass", 2),
        ("H100", "pass", 0),
        ("H200", "pass", 2),
        ("H100", "m.tool_version = lambda _: '99.0'", 0),
        ("H100", "m._SHAPING += ('errors',)", 0),
    ]
    for name, change, new in changes:
        stub.configure(name=f"Stub {name} (not a GPU)")
        counts = result_of(stub.python(run.format(change), *arguments))["trials"]
        assert (counts["new"], counts["reused"]) == (new, 2 - new), (name, change, counts)
    assert execute("t.db", "select count(*) from trials where status = 'ok' and not reused") == [(4,)]
    return "an H200 measures afresh; another ptxas or generator that makes the same cubins does not"


def random_kills():
    def start(shape):
        arguments = ["search", shape, "--predict", *TINY, "--trials", "40", "--db", "t.db", "--json"]
        return subprocess.Popen([sys.executable, "-m", "mmatune", *arguments], stdout=subprocess.DEVNULL)

    def rows():
        with Store(Path("t.db")) as store, store.reading() as db:
            return set(db.execute("select id, search_id, config from trials").fetchall())

    Path("t.db").touch()
    rng, seen, shapes = random.Random(0), set(), ["64x32x128", "64x32x128", "64x48x128", "64x64x128"]
    searches, kills = [start(shape) for shape in shapes], 0
    while running := [index for index, search in enumerate(searches) if search.poll() is None]:
        time.sleep(rng.uniform(0, 0.2))
        now = rows()
        assert now >= seen
        if len(now) >= 12 * (kills + 1) and kills < 8:
            index, kills = rng.choice(running), kills + 1
            searches[index].kill()
            searches[index].wait()
            searches[index] = start(shapes[index])
        seen = now
    assert [search.returncode for search in searches] == [0] * 4
    assert execute("t.db", "pragma integrity_check") == [("ok",)]
    return f"4 searches, two of them the same, ended well after {kills} kills, with all {len(seen)} trials"


def many_trials():
    def median_ms(numbers):
        times = []
        for number in numbers:
            begun = time.process_time()
            store.record(search, False, database.trial(number))
            times.append(time.process_time() - begun)
        return 1000 * statistics.median(times)

    with Store(database.DB, create=True) as store:
        search = store.begin(database.KEY)
        few = median_ms(range(1, 50))
        database.pad(store, 100_000)
        many = median_ms(range(50, 100))
    begun = time.process_time()
    with Store(database.DB, create=True):
        opening = time.process_time() - begun
    assert many < 2 * few, (few, many)
    return (
        f"recording takes {few:.1f} ms of CPU at first and {many:.1f} ms at 100,000; opening, {opening:.2f} s"
    )


CASES = (
    indexing, promotion, tiny_m, race, stale_output, tolerance, sticky_error, hang, warm_cache, another_card,
    random_kills, many_trials,
)  # fmt: skip


def main(names: list[str]) -> int:
    cases = {case.__name__: case for case in CASES}
    if set(names) - set(cases):
        sys.exit(f"the cases are {', '.join(cases)}")
    failures, environment = 0, dict(os.environ)
    for name in names or cases:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            try:
                print(f"{name}: {cases[name]()}", flush=True)
            except Exception:
                failures += 1
                print(f"{name}: FAILED\n{traceback.format_exc()}", flush=True)
            os.environ.clear()
            os.environ.update(environment)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
