"""Errors that a user can act on. The command line prints them as one line, with no traceback."""


class MmatuneError(Exception):
    """The base of every expected failure."""

    exit_status = 2


class InputError(MmatuneError, ValueError):
    """A shape, type, knob, file or path that cannot be used."""


class ToolError(MmatuneError):
    """Something that the machine lacks, such as ptxas or a GPU."""


class NoAnswerError(MmatuneError):
    """The question was fine and the answer is no: illegal, wrong, or outside the error budget."""

    exit_status = 1
