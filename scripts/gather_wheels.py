"""Gather the wheels that an offline GPU machine lacks, and mmatune's own, into one folder.

The machine is taken to have Python 3.12, a CUDA toolkit, numpy and PyTorch. The toolkit has ptxas and
nvdisasm, whose wheels alone would be over the limit. PyTorch brings Triton and the cuBLASLt library.
"""

import subprocess
import sys
import tomllib
from pathlib import Path

LIMIT_BYTES = 40 * 10**6
PRESENT = ("numpy", "nvidia-cuda-nvcc", "nvidia-cuda-nvdisasm")
ROOT = Path(__file__).resolve().parents[1]


def main(folder: Path) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pip = [sys.executable, "-m", "pip", "--quiet"]
    platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, 35)]
    target = ["--only-binary=:all:", "--python-version=3.12", "--platform=manylinux2014_x86_64", *platforms]
    for old in folder.glob("*.whl"):
        old.unlink()
    needs = [need for need in project["dependencies"] if not need.startswith(PRESENT)]
    subprocess.run([*pip, "download", *target, "--dest", folder, *needs, "pytest"], check=True)
    # Only nvmath's bindings are used, and they need none of its other dependencies.
    bindings = project["optional-dependencies"]["cublaslt"]
    subprocess.run([*pip, "download", *target, "--no-deps", "--dest", folder, *bindings], check=True)
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
    for present in folder.glob("numpy-*.whl"):
        present.unlink()

    sizes = [wheel.stat().st_size for wheel in folder.glob("*.whl")]
    print(f"{len(sizes)} wheels in {folder}, {sum(sizes) / 10**6:.1f} MB")
    if sum(sizes) > LIMIT_BYTES:
        sys.exit(f"that is over the limit of {LIMIT_BYTES / 10**6:.0f} MB")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
