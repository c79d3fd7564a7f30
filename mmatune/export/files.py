"""What every format gives: files, and what they could not keep."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from mmatune.export.digests import PERHAPS_UNEDITED, UNEDITED, with_digest
from mmatune.files import require_room, write_together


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
