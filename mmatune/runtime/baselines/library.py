"""What the libraries have in common."""

import importlib
from typing import Any, Protocol

from mmatune.runtime.runnable import Runnable, UnavailableError


class Library(Protocol):
    """A library set up for one problem that `peers.refusal` lets it have. It owns its candidates."""

    notes: dict[str, str]
    candidates: dict[str, Runnable]  # by label

    def close(self) -> None: ...


def import_optional(module: str, package: str, baseline: str) -> Any:
    """The extra that installs a baseline has its name."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        hint = f"install it with `pip install 'mmatune[{baseline.lower()}]'`"
        raise UnavailableError(f"the {baseline} baseline needs {package} ({error}); {hint}") from None
    except (ImportError, OSError) as error:
        raise UnavailableError(f"{package} cannot be imported: {error}") from None
