"""Gather into one folder all that an offline GPU machine lacks: wheels, the tests, and a script that runs them.

The machine is taken to have a CUDA toolkit, numpy, scipy and PyTorch. The wheels of scipy, or of the toolkit's
ptxas and nvdisasm, would alone pass the limit. PyTorch brings Triton and the cuBLASLt library.
"""

import argparse
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from mmatune.bench.checklist import commit_of

LIMIT_BYTES = 40 * 10**6
PRESENT = ("numpy", "scipy")  # checklist.sh looks for them
LEFT_OUT = (*PRESENT, "nvidia-cuda-nvcc", "nvidia-cuda-nvdisasm", "import-linter", "mypy", "ruff")
FOR_THE_TESTS = ("tests", "benchmarks", "examples", "docs", "scripts")
ROOT = Path(__file__).resolve().parents[1]


def gather_wheels(folder: Path, python: str, machine: str) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras, pip = project["optional-dependencies"], [sys.executable, "-m", "pip", "--quiet"]
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 35))]
    target = [
        "--only-binary=:all:",
        f"--python-version={python}",
        *(f"--platform={t}_{machine}" for t in tags),
    ]
    for old in folder.glob("*.whl"):
        old.unlink()
    needs = [need for need in (*project["dependencies"], *extras["dev"]) if not need.startswith(LEFT_OUT)]
    subprocess.run([*pip, "download", *target, "--dest", folder, *needs], check=True)
    # Only nvmath's bindings are used, and they need none of its other dependencies.
    subprocess.run(
        [*pip, "download", *target, "--no-deps", "--dest", folder, *extras["cublaslt"]], check=True
    )
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
    for name in PRESENT:  # other packages bring them in
        for wheel in folder.glob(f"{name}-*.whl"):
            wheel.unlink()


def gather_tests(folder: Path) -> None:
    checkout = folder / "checkout"
    if (checkout / "COMMIT").exists():
        shutil.rmtree(checkout)
    checkout.mkdir()
    (checkout / "COMMIT").write_text(commit_of(ROOT) or "")
    for name in FOR_THE_TESTS:
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", checkout)
    shutil.copy(ROOT / "scripts" / "checklist.sh", folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python", default="3.12", help="the GPU machine's version of Python")
    parser.add_argument("--machine", default="x86_64", help="what `uname -m` prints there")
    options = parser.parse_args()
    gather_wheels(options.folder, options.python, options.machine)
    gather_tests(options.folder)
    size = sum(path.stat().st_size for path in options.folder.rglob("*") if path.is_file())
    print(f"{options.folder} holds {size / 10**6:.1f} MB; on the GPU machine, run its checklist.sh")
    if size > LIMIT_BYTES:
        sys.exit(f"that is over the limit of {LIMIT_BYTES / 10**6:.0f} MB")


if __name__ == "__main__":
    main()
