"""A checklist's records as one file, to bring home from a GPU machine and to resume from on another."""

import gzip
import io
import re
import tarfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import msgspec

from mmatune.errors import InputError
from mmatune.files import write_together
from mmatune.records import Target

PROVENANCE = "machine.json"
_MOST_BYTES = 2**29  # unpacked
_NAME = re.compile(r"\w[\w.-]{0,199}", re.ASCII)
_SUFFIXES = (".csv", ".json", ".log", ".db")


class Provenance(msgspec.Struct, frozen=True):
    target: Target
    generator: str
    date: str
    commit: str | None
    doctor: dict[str, str]

    @property
    def folder(self) -> str:
        return folder_name(self.target.gpu, self.generator)


def folder_name(gpu: str, generator: str) -> str:
    return f"{gpu}-{generator}"


def read_provenance(data: bytes, source: Path) -> Provenance:
    try:
        return msgspec.json.decode(data, type=Provenance)
    except msgspec.DecodeError as error:
        raise InputError(f"cannot read {source}: {error}") from None


def _records(folder: Path) -> dict[str, bytes]:
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    return {path.name: path.read_bytes() for path in paths if path.is_file() and _is_record(path.name)}


def _is_record(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and name.endswith(_SUFFIXES)


def packed(folder: Path) -> bytes:
    """A .tar.gz that holds the folder under its usual name."""
    files, content = _records(folder), io.BytesIO()
    top = read_provenance(files[PROVENANCE], folder / PROVENANCE).folder
    with tarfile.open(fileobj=content, mode="w:gz", compresslevel=6) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(f"{top}/{name}")
            member.size, member.mtime = len(data), int((folder / name).stat().st_mtime)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def read_archive(path: Path) -> tuple[Provenance, dict[str, bytes]]:
    """Anything but plain records in one folder is refused, so no name can lead outside it."""
    refusal, files = f"{path} is not an archive of `mmatune checklist`", {}
    try:
        with gzip.open(path) as stream:
            content = stream.read(_MOST_BYTES + 1)  # to its end, where the checksum is
        if len(content) > _MOST_BYTES:
            raise InputError(f"{refusal}: it unpacks to over {_MOST_BYTES // 2**20} MiB")
        with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as archive:
            for member in archive:
                top, _, name = member.name.partition("/")
                if not (member.type == tarfile.REGTYPE and _NAME.fullmatch(top) and _is_record(name)):
                    raise InputError(f"{refusal}: it holds {member.name!r}")
                files[name] = content[member.offset_data : member.offset_data + member.size]
    except (gzip.BadGzipFile, EOFError, zlib.error, tarfile.TarError) as error:
        raise InputError(f"{refusal}, or it is damaged: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if PROVENANCE not in files:
        raise InputError(f"{refusal}: it has no {PROVENANCE}")
    provenance = read_provenance(files[PROVENANCE], path)
    if not _NAME.fullmatch(provenance.folder):
        raise InputError(f"{refusal}: it names the folder {provenance.folder!r}")
    return provenance, files


def restore(files: Mapping[str, bytes], folder: Path, source: Path, *, force: bool = False) -> list[Path]:
    """Put an archive's records in `folder`, and lose no row that is there. Returns the files that changed.

    A run only appends to its CSV files, so of two copies of one run the longer is the later.
    """
    present = _records(folder)
    changed = {name: data for name, data in files.items() if present.get(name) != data}
    if present and not force:
        tables = [name for name in {*files, *present} if name.endswith(".csv")]
        is_later, is_earlier = (
            all(longer.get(name, b"").startswith(shorter.get(name, b"")) for name in tables)
            for longer, shorter in ((files, present), (present, files))
        )
        if PROVENANCE in changed or not (is_later or is_earlier):
            raise InputError(
                f"{folder} holds other records than {source}, and was left as it is; "
                "move one of them away, or replace the folder's with `mmatune unpack --force`"
            )
        if is_earlier:
            changed = {name: data for name, data in changed.items() if name not in present}
    return write_together(folder, changed)
