"""Gives a command an option for each field of `ProblemOptions`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any, get_args

from typer import Option

from mmatune.options import ProblemOptions as ProblemOptions

Command = Callable[..., None]

USUAL = ProblemOptions()


def _as_option(field: inspect.Parameter) -> inspect.Parameter:
    kind, (text, metavar) = get_args(field.annotation)
    option = Option(f"--{field.name.replace('_', '-')}", metavar=metavar, help=text)
    return field.replace(annotation=Annotated[kind, option])


def takes_problem(without: Sequence[str] = ()) -> Callable[[Command], Command]:
    """The options take the place of the command's parameter `given: ProblemOptions`, and are gathered into it."""

    def decorate(command: Command) -> Command:
        fields = inspect.signature(ProblemOptions).parameters.values()
        options = [_as_option(field) for field in fields if field.name not in without]
        own = inspect.signature(command).parameters
        parameters, place = list(own.values()), list(own).index("given")
        parameters[place : place + 1] = options

        @functools.wraps(command)
        def gather(**values: Any) -> None:
            given = ProblemOptions(**{option.name: values.pop(option.name) for option in options})
            command(**values, given=given)

        signature = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in parameters])
        gather.__signature__ = signature  # type: ignore[attr-defined]
        return gather

    return decorate
