"""A bundle: the result, the PTX, the cubin and the launch, in one folder."""

from pathlib import Path

from mmatune.errors import InputError
from mmatune.files import write_atomically
from mmatune.launch import Kernel
from mmatune.records import Result, Results, to_json


def write_bundle(folder: Path, result: Result, kernel: Kernel) -> list[Path]:
    files = {
        folder / "kernel.ptx": kernel.ptx.encode(),
        folder / "kernel.cubin": kernel.cubin,
        folder / "launch.json": to_json(kernel.launch),
        folder / "best.json": to_json(Results(1, (result,))),
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, data in files.items():
            write_atomically(path, data)
    except OSError as error:
        reason = "it is a file, not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"cannot write the bundle to {folder}: {reason}") from None
    return list(files)
