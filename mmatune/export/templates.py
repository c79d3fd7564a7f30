"""The Jinja2 templates, which lie in each format's folder. What fills one is never read as a template."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jinja2 import Environment


def render(template: str, /, **values: object) -> str:
    return _environment().get_template(f"{template}.jinja").render(values)


@cache
def _environment() -> "Environment":
    import jinja2  # a search imports the formats' limits, and has no use for this

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"braced": _braced, "comment": comment, "repr": repr}
    return environment


def _braced(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def comment(text: object, start: str = "// ", later: str | None = None) -> str:
    """As comment lines, whatever characters the text holds. Those after the first are indented by default."""
    plain = "".join(char if char.isprintable() else " " for char in str(text))
    return fill(plain, 110, initial_indent=start, subsequent_indent=later or f"{start}  ")
