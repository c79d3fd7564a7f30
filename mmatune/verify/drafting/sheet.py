"""A draft in the making: the kernel, what has been found and on what basis, and what is still needed."""

from string import ascii_lowercase
from typing import Any, cast

from mmatune.emulation_records import DraftedField
from mmatune.errors import InputError
from mmatune.launch import Dim3
from mmatune.problem import Problem, parse_problem
from mmatune.verify.drafting.answers import BUFFERS, Answers
from mmatune.verify.emulator.gemm.mistakes import in_one_message, mismatches
from mmatune.verify.emulator.launcher import choose_arch
from mmatune.verify.emulator.ptx.facts import parameter_kinds, reads_register
from mmatune.verify.emulator.ptx.linker import link
from mmatune.verify.emulator.ptx.syntax import Function, Module

_FIRST = "entry", "arch", "grid", "block", "cluster", "shared_bytes"


class Sheet:
    """What the user has given is never asked for, and overrides what is found. `options` are the problem's."""

    def __init__(self, module: Module, entry: Function, shape: str, answers: Answers) -> None:
        self.module, self.entry, self._shape, self.answers = module, entry, shape, answers
        if mistakes := mismatches(
            module, {**answers.words, **answers.shapes, **answers.nbytes, "entry": entry.name}
        ):
            raise InputError(in_one_message(mistakes))
        self.program = link(module, entry, choose_arch(module, answers.words.get("arch")))
        self.arch = answers.words.get("arch", self.program.arch)
        self.kinds = parameter_kinds(self.program, entry)
        answers.check(entry, self.kinds)
        for index, meaning in answers.params.items():
            if self.kinds[index] in ("pointer", "integer"):
                self.kinds[index] = "pointer" if meaning in (None, *BUFFERS) else "integer"
        self.options: dict[str, Any] = {}
        self.questions: dict[str, str] = {}
        self._given = answers.by_name()
        self._fields = {name: _field(name, value, "given") for name, value in self._given.items()}
        self.found("entry", entry.name, "the only one")
        if "addend" in answers.params.values():
            self.option("beta", 1.0, "there is an addend")
        self.found("arch", self.arch, f".target {module.target}")

    @property
    def problem(self) -> Problem:
        return parse_problem(self._shape, **self.options | self.answers.options)

    @property
    def fields(self) -> tuple[DraftedField, ...]:
        """The launch, the problem, and then each parameter with its map."""

        def place(each: DraftedField) -> tuple[int, int]:
            number = each.name.lstrip(ascii_lowercase)
            if number.isdigit():
                return 1 + int(number), not each.name.startswith("param")
            return 0, (*_FIRST, each.name).index(each.name)

        return tuple(
            sorted((each for name, each in self._fields.items() if name not in self.questions), key=place)
        )

    def reads(self, register: str) -> bool:
        return reads_register(self.program, register)

    def shape_of(self, name: str, directive: str) -> Dim3 | None:
        if value := self.entry.directives.get(directive):
            self.found(name, value, f".{directive}")
        return self.answers.shapes.get(name) or cast(Dim3 | None, value)

    def found(self, name: str, value: object, basis: str, *, assumed: bool = False) -> None:
        if name not in self._given:
            self._fields[name] = _field(name, value, basis, assumed)

    def option(self, name: str, value: object, basis: str, *, assumed: bool = False) -> None:
        self.options[name] = value
        self.found(name, value, basis, assumed=assumed)

    def ask(self, name: str, example: str, why: str) -> None:
        if name not in self._given:
            self.questions[name] = f"--set {name}={example}: {why}"


def _field(name: str, value: object, basis: str, assumed: bool = False) -> DraftedField:
    text = ",".join(map(str, value)) if isinstance(value, tuple) else "null" if value is None else str(value)
    return DraftedField(name, text, basis, assumed)
