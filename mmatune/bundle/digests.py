"""The SHA-256 digests in best.json, which bind a bundle's files to it and to each other."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from mmatune.bundle import BEST


def digest(name: str, data: bytes) -> str:
    """best.json cannot hold a digest of all of itself, so its own is of its problem and config."""
    return hashlib.sha256(_subject(data) if name == BEST else data).hexdigest()


def digests(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: digest(name, data) for name, data in files.items()}


def _subject(best: bytes) -> bytes:
    """From the text and not from our types, so that a knob added later leaves the digest as it was."""
    result = json.loads(best, parse_float=_number)["results"][0]
    subject = {field: result[field] for field in ("config", "problem")}
    return json.dumps(subject, sort_keys=True, separators=(",", ":")).encode()


def _number(text: str) -> float:
    """A tool that reformats the file may write 2.0 as 2."""
    return int(value) if (value := float(text)).is_integer() else value


def is_unchanged(path: Path) -> bool | None:
    """Whether a file is what the best.json beside it says. None if there is no digest to go by."""
    best = path.with_name(BEST)
    try:
        if not (best.is_file() and path.is_file()):
            return None
        recorded = json.loads(best.read_bytes())["sha256"][path.name]
        return bool(recorded == digest(path.name, path.read_bytes()))
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
