import json
import subprocess
import sys

from typer.testing import CliRunner

from mmatune.cli import app
from mmatune.config import DEFAULTS, format_pins

# Kernels this small assemble and emulate in a moment.
PLAIN = ["--set", format_pins(DEFAULTS)]
TINY = ["--set", "instr=64x16x16 tile=64x16x64 warps=4x1", *PLAIN]


def mmatune(*arguments, status=0):
    """Run a command in this process."""
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


def spawn(env, *arguments, status=0):
    """Run a command in a process of its own, as the stub driver needs."""
    command = [sys.executable, "-m", "mmatune", *map(str, arguments)]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def result_of(done):
    (result,) = json.loads(done.stdout)["results"]
    return result


def words(done):
    """The output with its wrapping undone."""
    return " ".join(done.stdout.split())
