"""Completion of values in the shell. Typer completes commands and options, and the shell completes files."""

import inspect
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal, get_args, get_origin

import typer
from typer.core import TyperGroup
from typer.models import ParameterInfo

from mmatune.errors import MmatuneError
from mmatune.options import DEFAULT_DB

# By a parameter's name or metavar, the tables whose keys are its values. Each is imported only when it is asked for.
_TABLES = {
    "TYPE": ["mmatune.isa.types:TYPES"],
    "activation": ["mmatune.problem:ACTIVATIONS"],
    "gpu": ["mmatune.isa.gpus:GPUS"],
    "arch": ["mmatune.isa.instructions:ARCHS", "mmatune.isa.gpus:GPUS"],
    "format_": ["mmatune.export.formats:FORMATS"],
}


def attach(app: typer.Typer) -> None:
    """Give each parameter of the registered commands the values that its name or its metavar calls for."""
    app.info.cls = _Rejoining
    for command in app.registered_commands:
        assert command.callback
        for name, parameter in inspect.signature(command.callback).parameters.items():
            for info in get_args(parameter.annotation):
                if isinstance(info, ParameterInfo) and not info.autocompletion:
                    info.autocompletion = _completer(name, info.metavar or "")


class _Rejoining(TyperGroup):
    """Bash cuts `family=wg` into three words, and replaces only the last. The knob goes in the context."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        if os.environ.get("_MMATUNE_COMPLETE") == "complete_bash":
            words = [*os.environ["COMP_WORDS"].split("\n"), ""][: int(os.environ["COMP_CWORD"]) + 1]
            if words[-1] == "=":
                words.append("")
            if len(words) > 3 and words[-2] == "=":
                del words[-2]
                if not words[-2].startswith("-"):
                    kwargs["obj"] = words.pop(-2)
                if words[-2] == "=":
                    del words[-2]
            words = "\n".join(words).replace("\n=\n", "=").split("\n")
            os.environ.update(COMP_WORDS="\n".join(words), COMP_CWORD=str(len(words) - 1))
        return super().main(*args, **kwargs)


def _completer(name: str, metavar: str) -> Callable[..., list[str]] | None:
    if tables := _TABLES.get(name) or _TABLES.get(metavar):
        return lambda: [key for table in tables for key in resolve_name(table)]
    if name == "settings":
        return _settings
    if name == "search_id":
        return _search_ids
    words = [word for word in metavar.split("|") if word.isalpha() and word.islower()]
    return (lambda: words) if words else None


def _search_ids(ctx: typer.Context) -> list[str]:
    from mmatune.store import Store

    try:
        with Store(Path(ctx.params.get("db") or DEFAULT_DB)) as store:
            return [str(search.id) for search in store.searches()]
    except MmatuneError:
        return []


def _settings(ctx: typer.Context, incomplete: str) -> list[str]:
    from mmatune.config import KNOBS

    def values(name: str) -> list[str]:
        knob = KNOBS[name]
        return list(dict.fromkeys([*map(knob.format, _literals(knob.annotation)), *knob.words, knob.example]))

    if ctx.obj:
        return values(ctx.obj) if ctx.obj in KNOBS else []
    names = [name for name in KNOBS if f"{name}=".startswith(incomplete) or incomplete.startswith(f"{name}=")]
    if len(names) != 1:
        return [f"{name}=" for name in names]
    # A shell ends the word when there is one choice, so a lone example goes beside the bare name.
    choices = values(names[0])
    return [f"{names[0]}={value}" for value in (["", *choices] if len(choices) == 1 else choices)]


def _literals(annotation: Any) -> Iterator[object]:
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    else:
        for part in get_args(annotation):
            yield from _literals(part)
