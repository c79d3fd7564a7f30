"""Writing a bundle: the result, the PTX, the cubin and the launch, in one folder."""

from pathlib import Path

from msgspec.structs import replace

from mmatune.bundle import BEST, CUBIN, LAUNCH, PTX
from mmatune.bundle.digests import digests
from mmatune.export.files import Export, write_export
from mmatune.launch import Kernel
from mmatune.records import Result, Results, to_json


def bundle_files(result: Result, kernel: Kernel) -> dict[str, bytes]:
    best = Results(1, (result,))
    files = {PTX: kernel.ptx.encode(), CUBIN: kernel.cubin, LAUNCH: to_json(kernel.launch)}
    return files | {BEST: to_json(replace(best, sha256=digests(files | {BEST: to_json(best)})))}


def write_bundle(folder: Path, result: Result, kernel: Kernel, *, force: bool = False) -> list[Path]:
    return write_export(folder, Export(bundle_files(result, kernel)), force=force)
