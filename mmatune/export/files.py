"""Writing an export's files. A bundle's are made here too, since `emit` and `Tuned` need no other format."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from mmatune.bundle import BEST, CUBIN, LAUNCH, PTX
from mmatune.bundle.digests import digests
from mmatune.export.digests import PERHAPS_UNEDITED, UNEDITED, with_digest
from mmatune.files import require_room, write_together
from mmatune.launch import Kernel
from mmatune.records import Result, Results, to_json


@dataclass(frozen=True)
class Export:
    """`files` go by their names in the folder. `dropped` has a line for each thing left out or changed."""

    files: dict[str, bytes]
    dropped: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def check_folder(folder: Path, names: Iterable[str], *, force: bool = False) -> None:
    """Refuse now a folder to which `write_export` could not write files of these names."""
    require_room(folder, names, None if force else PERHAPS_UNEDITED)


def write_export(folder: Path, export: Export, *, force: bool = False) -> list[Path]:
    """The files gain their digests. Without `force`, they replace only what is as an earlier export wrote it."""
    files = {name: with_digest(name, data) for name, data in export.files.items()}
    return write_together(folder, files, None if force else UNEDITED)


def bundle_files(result: Result, kernel: Kernel) -> dict[str, bytes]:
    best = Results(1, (result,))
    files = {PTX: kernel.ptx.encode(), CUBIN: kernel.cubin, LAUNCH: to_json(kernel.launch)}
    return files | {BEST: to_json(replace(best, sha256=digests(files | {BEST: to_json(best)})))}


def write_bundle(folder: Path, result: Result, kernel: Kernel, *, force: bool = False) -> list[Path]:
    return write_export(folder, Export(bundle_files(result, kernel)), force=force)
