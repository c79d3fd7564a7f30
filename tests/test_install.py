import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


@pytest.mark.heavy
def test_a_wheel_runs_the_main_job_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT], check=True
    )
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    programs = tmp_path / "venv" / "bin"
    subprocess.run([programs / "pip", "install", "-q", *tmp_path.glob("*.whl")], check=True)
    done = subprocess.run(
        [programs / "mmatune", "search", "4096x4096x4096", "--trials", "20"],
        cwd=tmp_path,
        env={"PATH": "", "XDG_CACHE_HOME": str(tmp_path)},  # no toolkit within reach
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "Winner" in done.stdout
