"""Writing files so that no reader ever sees half of one or half of a set, and nobody loses one of their own."""

import fcntl
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from mmatune.errors import InputError

# A set is written into the first folder. Giving that folder the second name commits the set, whose files
# then move out into their places. Only a killed writer leaves either, and the next one clears up after it.
_DRAFT = ".mmatune-draft"
_PENDING = ".mmatune-pending"
_MOST_READ = 2**26  # bytes of a file, to tell its kind
_MOST_NAMED = 8  # files in one refusal


@dataclass(frozen=True)
class Kind:
    """A kind of file that a command writes, and so may replace. `name` completes "it is not ..."."""

    name: str
    recognises: Callable[[Path], bool]

    @classmethod
    def matching(cls, name: str, pattern: bytes) -> "Kind":
        """Files that start with a match of a regular expression, whose dot takes any byte."""
        return cls(name, lambda path: bool(re.match(pattern, first_bytes(path), re.DOTALL)))

    @classmethod
    def json(cls, name: str, *keys: str) -> "Kind":
        """JSON objects that have all these keys."""

        def recognises(path: Path) -> bool:
            try:
                found = json.loads(first_bytes(path))
            except (ValueError, RecursionError):
                return False
            return isinstance(found, dict) and found.keys() >= {*keys}

        return cls(name, recognises)


@dataclass(frozen=True)
class Output:
    """The file that a command is to write. Make it ahead of the slow work: it refuses now what `write` would.

    It replaces an empty file, or one of `kind` that is none of the command's `inputs`. With `force` it replaces
    any file or symbolic link. Every refusal is an InputError.
    """

    path: Path
    kind: Kind
    force: bool = False
    inputs: Collection[Path] = ()

    def __post_init__(self) -> None:
        with _reporting(self.path):
            self._check()

    def write(self, data: bytes) -> None:
        with _reporting(self.path):
            self._check()
            write_atomically(self.path, data)

    def _check(self) -> None:
        path, folder = self.path, self.path.parent
        if not folder.is_dir():
            raise InputError(f"cannot write {path}: there is no folder {folder}")
        _require_replaceable({path: None}, None if self.force else self.kind)
        if not self.force and path.exists() and any(p.exists() and p.samefile(path) for p in self.inputs):
            raise _kept([path], "it is one of this command's inputs")
        if not os.access(folder, os.W_OK | os.X_OK):
            raise InputError(f"cannot write {path}: the folder {folder} is read-only")


@contextmanager
def _reporting(target: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = "it is a file, not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"cannot write {target}: {reason}") from None


def _require_replaceable(files: Mapping[Path, bytes | None], kind: Kind | None) -> None:
    """A link is replaced and never followed. Those in /dev and /proc stand for devices, whatever they lead to.

    `files` has each one's new bytes, if they are known. The refusal names all that `--force` would destroy.
    """
    for path in files:
        home = Path(os.path.realpath(path.parent))
        is_stream = path.is_symlink() and (home == Path("/dev") or home.is_relative_to("/proc"))
        if is_stream or (path.exists() and not path.is_file()):
            what = "a folder" if path.is_dir() else "a device, a pipe or a socket"
            raise InputError(f"{path} is {what}, not a plain file, and was left as it is")
    if kind and (kept := {path: why for path, new in files.items() if (why := _why_kept(path, new, kind))}):
        raise _kept([*kept], next(iter(kept.values())))


def _why_kept(path: Path, new: bytes | None, kind: Kind) -> str | None:
    if path.is_symlink():
        return "it is a symbolic link"
    if not path.exists() or not path.stat().st_size:
        return None
    if not os.access(path, os.R_OK):
        return "it cannot be read"
    return None if kind.recognises(path) or first_bytes(path) == new else f"it is not {kind.name}"


def _kept(paths: list[Path], why: str) -> InputError:
    first, *others = map(str, paths[:_MOST_NAMED])
    if more := len(paths[_MOST_NAMED:]):
        others.append(f"{more} more")
    also, them = (f" (also kept: {', '.join(others)})", "them") if others else ("", "it")
    return InputError(
        f"{first} was left as it is, since {why}{also}; write somewhere else, or replace {them} with --force"
    )


def first_bytes(path: Path) -> bytes:
    """Enough to tell its kind, or none if it is no file that can be read."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return b""
    with path.open("rb") as file:
        return file.read(_MOST_READ)


def write_atomically(path: Path, data: bytes) -> None:
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        temporary.write_bytes(data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_together(folder: Path, files: Mapping[str, bytes], kind: Kind | None = None) -> list[Path]:
    """Put `files` in `folder`, which is made if need be: all of them, or none and an InputError.

    A name may go through subfolders. Other files in the folder stay. With a `kind`, a file that is there
    already is replaced only if it is empty, is of that kind, or has the very bytes that replace it.
    """
    with _reporting(f"to {folder}"):
        made = [each for each in (folder, *folder.parents) if not each.exists()]
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with _locked(folder, fcntl.LOCK_EX):
                _require_room(folder, files, kind)
                try:
                    for name, data in files.items():
                        _write_to_disk(folder / _DRAFT / name, data)
                    if files:
                        (folder / _DRAFT).rename(folder / _PENDING)
                finally:
                    _settle(folder)
        except OSError:
            for each in made:
                with suppress(OSError):
                    each.rmdir()
            raise
    return [folder / name for name in files]


def require_room(folder: Path, names: Iterable[str], kind: Kind | None) -> None:
    """Refuse ahead of the slow work what `write_together` would refuse after it."""
    with _reporting(f"to {folder}"), _locked(folder, fcntl.LOCK_EX):
        _require_room(folder, dict.fromkeys(names), kind)


def read_together(folder: Path, names: Iterable[str]) -> dict[str, bytes]:
    """Files as one `write_together` gave them, even if it is under way or was killed. Raises OSError."""
    wanted = {name: folder / name for name in names}
    with held_still(folder, wanted.values()) as paths:
        return {name: path.read_bytes() for name, path in zip(wanted, paths, strict=True)}


@contextmanager
def held_still(folder: Path, paths: Collection[Path]) -> Iterator[list[Path]]:
    """Where to read `paths`, while no `write_together` changes `folder`. Those outside it are as given."""
    with _locked(folder, fcntl.LOCK_SH):
        newer = [folder / _PENDING / p.relative_to(folder) if p.is_relative_to(folder) else p for p in paths]
        yield [new if os.access(new, os.F_OK) else old for old, new in zip(paths, newer, strict=True)]


@contextmanager
def _locked(folder: Path, kind: int) -> Iterator[None]:
    with ExitStack() as stack:
        # Some clusters mount their disks without locks. A folder that is not there fails at its first use.
        with suppress(OSError):
            handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, handle)
            fcntl.flock(handle, kind)
        yield


def _require_room(folder: Path, files: Mapping[str, bytes | None], kind: Kind | None) -> None:
    """Find before the commit what would stop a file from moving into its place after it."""
    _settle(folder)
    paths = {folder / name: data for name, data in files.items()}
    for path in paths:
        home = next(each for each in path.parents if os.path.lexists(each))
        if not home.is_dir():
            raise InputError(f"cannot write to {home}: it is not a folder")
        if not os.access(home, os.W_OK | os.X_OK):
            raise InputError(f"cannot write to {home}: it is read-only")
    _require_replaceable(paths, kind)


def _write_to_disk(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())  # a network disk may say only now that it is full


def _settle(folder: Path) -> None:
    """Drop a set that was not committed, and put in place one that was."""
    shutil.rmtree(folder / _DRAFT, ignore_errors=True)
    pending = folder / _PENDING
    if pending.is_dir() and not pending.is_symlink():
        for source in [each for each in pending.rglob("*") if each.is_file()]:
            target = folder / source.relative_to(pending)
            target.parent.mkdir(parents=True, exist_ok=True)
            source.replace(target)
        shutil.rmtree(pending)
