"""A test-only libcuda. The real bindings call it, it checks their arguments, and the emulator runs kernels.

    def test_something(stub):
        stub.configure(faults={2: "hang"}, noise=0.02)
        subprocess.run([sys.executable, "-m", "mmatune", "search", "64x64x64"], env=stub.env)
        assert stub.log("cuGraphLaunch")

The loader reads LD_LIBRARY_PATH when a process starts, so only subprocesses see the stub.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import msgspec

from mmatune.runtime.values import Device
from tests.stub_driver.options import FOLDER_VARIABLE, RESULTS_VARIABLE, Options

ROOT = Path(__file__).resolve().parents[2]

_PROBE = (
    "import sys, msgspec; from mmatune.runtime.device import probe; "
    "sys.stdout.buffer.write(msgspec.json.encode(probe()))"
)


def build(compiler, folder):
    (folder / "preload").mkdir()
    for target in folder / "libcuda.so.1", folder / "libnvidia-ml.so.1", folder / "preload/libcublasLt.so.13":
        source = Path(__file__).with_name(target.name.partition(".")[0] + ".c")
        flags = ["-shared", "-fPIC", "-Wall", "-Werror", f"-Wl,-z,lazy,-soname,{target.name}"]
        subprocess.run([compiler, *flags, source, "-o", target], check=True)
    (folder / "results").mkdir()
    return folder


def _prepended(variable, path):
    return os.pathsep.join(filter(None, [str(path), os.environ.get(variable)]))


class Stub:
    """One pretend card. Its options, log and count of kernels are shared by every process that uses it."""

    def __init__(self, library_folder, folder):
        self.folder = folder
        self.variables = {
            "LD_LIBRARY_PATH": _prepended("LD_LIBRARY_PATH", library_folder),
            "PYTHONPATH": _prepended("PYTHONPATH", ROOT),
            "TMPDIR": str(folder),  # the card's lock file goes here, so parallel tests do not take turns
            # Preloaded, since nvmath prefers an installed wheel's library to the loader's path.
            "LD_PRELOAD": str(library_folder / "preload/libcublasLt.so.13"),
            "TRITON_CACHE_DIR": str(library_folder / "triton"),
            FOLDER_VARIABLE: str(folder),
            RESULTS_VARIABLE: str(library_folder / "results"),
        }
        self.configure()

    @property
    def env(self):
        return os.environ | self.variables

    def configure(self, **options):
        """Replace the `Options`. A process reads them once, when it loads the library."""
        checked = msgspec.convert(options, Options)
        (self.folder / "options.json").write_bytes(msgspec.json.encode(checked))

    def python(self, code, *arguments):
        command = [sys.executable, "-c", code, *arguments]
        return subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=300)

    def probe(self):
        done = self.python(_PROBE)
        assert done.returncode == 0, done.stderr
        return msgspec.json.decode(done.stdout, type=Device)

    def log(self, *names):
        """The entries for these driver calls, or all. Each has "call", "pid" and "card"; a refused one, "error"
        and "why". Beside the calls there are "emulate" and "hang" entries."""
        path = self.folder / "log.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [entry for entry in map(json.loads, lines) if not names or entry["call"] in names]

    def held(self):
        """The allocations that have not been freed."""
        return len(self.log("cuMemAlloc")) - len(self.log("cuMemFree"))

    def errors(self):
        return [entry for entry in self.log() if "error" in entry]
