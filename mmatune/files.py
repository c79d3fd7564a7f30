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


@dataclass(frozen=True)
class Kind:
    """A kind of file that a command writes, and so may replace. `name` completes "it is not ..."."""

    name: str
    recognises: Callable[[Path], bool]

    @classmethod
    def matching(cls, name: str, pattern: bytes) -> "Kind":
        """Files that start with a match of a regular expression, whose dot takes any byte."""
        return cls(name, lambda path: bool(re.match(pattern, _start(path), re.DOTALL)))

    @classmethod
    def json(cls, name: str, /, *keys: str, **values: object) -> "Kind":
        """JSON objects that have all these keys, and these values."""

        def recognises(path: Path) -> bool:
            try:
                found = json.loads(_start(path))
            except (ValueError, RecursionError):
                return False
            return isinstance(found, dict) and found.keys() >= {*keys} and found.items() >= values.items()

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
        with self._reporting():
            self._check()

    def write(self, data: bytes) -> None:
        with self._reporting():
            self._check()
            write_atomically(self.path, data)

    def _check(self) -> None:
        path, folder = self.path, self.path.parent
        if not folder.is_dir():
            raise InputError(f"cannot write {path}: there is no folder {folder}")
        _require_replaceable(path, self.kind, self.force)
        if not self.force and path.exists() and any(p.exists() and p.samefile(path) for p in self.inputs):
            raise _kept(path, "it is one of this command's inputs")
        if not os.access(folder, os.W_OK | os.X_OK):
            raise InputError(f"cannot write {path}: the folder {folder} is read-only")

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot write {self.path}: {error.strerror}") from None


def _require_replaceable(path: Path, kind: Kind | None, force: bool) -> None:
    """A link is replaced and never followed. Those in /dev and /proc stand for devices, whatever they lead to."""
    home = Path(os.path.realpath(path.parent))
    is_stream = path.is_symlink() and (home == Path("/dev") or home.is_relative_to("/proc"))
    if is_stream or (path.exists() and not path.is_file()):
        what = "a folder" if path.is_dir() else "a device, a pipe or a socket"
        raise InputError(f"{path} is {what}, not a plain file, and was left as it is")
    if force or kind is None:
        return
    if path.is_symlink():
        raise _kept(path, "it is a symbolic link")
    if path.exists() and path.stat().st_size:
        if not os.access(path, os.R_OK):
            raise _kept(path, "it cannot be read")
        if not kind.recognises(path):
            raise _kept(path, f"it is not {kind.name}")


def _kept(path: Path, why: str) -> InputError:
    return InputError(
        f"{path} was left as it is, since {why}; write somewhere else, or replace it with --force"
    )


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_MOST_READ)


def write_atomically(path: Path, data: bytes) -> None:
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        temporary.write_bytes(data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_together(
    folder: Path,
    files: Mapping[str, bytes],
    kind_of: Callable[[str], Kind] | None = None,
    *,
    force: bool = False,
) -> list[Path]:
    """Put `files` in `folder`, which is made if need be: all of them, or none and an InputError.

    A name may go through subfolders. Other files in the folder stay. With `kind_of`, which gives each name's
    kind, a file that is there already is replaced only as an `Output` would replace it.
    """
    made: list[Path] = []
    try:
        made = [each for each in (folder, *folder.parents) if not each.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder, fcntl.LOCK_EX):
            _settle(folder)
            _require_room(folder, files, kind_of, force)
            try:
                for name, data in files.items():
                    _write_to_disk(folder / _DRAFT / name, data)
                if files:
                    (folder / _DRAFT).rename(folder / _PENDING)
            finally:
                _settle(folder)
    except OSError as error:
        for each in made:
            with suppress(OSError):
                each.rmdir()
        raise _unwritable(folder, error) from None
    return [folder / name for name in files]


def require_room(
    folder: Path, names: Iterable[str], kind_of: Callable[[str], Kind], *, force: bool = False
) -> None:
    """Refuse ahead of the slow work what `write_together` would refuse after it."""
    try:
        with _locked(folder, fcntl.LOCK_EX):
            _settle(folder)
            _require_room(folder, names, kind_of, force)
    except OSError as error:
        raise _unwritable(folder, error) from None


def _unwritable(folder: Path, error: OSError) -> InputError:
    reason = "it is a file, not a folder" if isinstance(error, FileExistsError) else error.strerror
    return InputError(f"cannot write to {folder}: {reason}")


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


def _require_room(
    folder: Path, names: Iterable[str], kind_of: Callable[[str], Kind] | None, force: bool
) -> None:
    """Find before the commit what would stop a file from moving into its place after it."""
    for name in names:
        path = folder / name
        home = next(each for each in path.parents if os.path.lexists(each))
        if not home.is_dir() or not os.access(home, os.W_OK | os.X_OK):
            raise InputError(
                f"cannot write to {home}: it is {'read-only' if home.is_dir() else 'not a folder'}"
            )
        _require_replaceable(path, kind_of(name) if kind_of else None, force)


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
