"""What every format gives: files, and what they could not keep."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from mmatune.export.kinds import kind_of
from mmatune.files import require_room, write_together


@dataclass(frozen=True)
class Export:
    """`files` go by their names in the folder. `dropped` has a line for each thing left out or changed."""

    files: dict[str, bytes]
    dropped: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def check_folder(folder: Path, names: Iterable[str], *, force: bool = False) -> None:
    """Refuse now a folder to which `write_export` could not write files of these names."""
    require_room(folder, names, kind_of, force=force)


def write_export(folder: Path, export: Export, *, force: bool = False) -> list[Path]:
    """Without `force`, it replaces only what an earlier export wrote."""
    return write_together(folder, export.files, kind_of, force=force)
