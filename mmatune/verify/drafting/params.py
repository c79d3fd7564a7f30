"""Gives each of a kernel's parameters its meaning, and then its value."""

from typing import Any, cast

import msgspec

from mmatune.emulation_records import UNREAD
from mmatune.launch import Param
from mmatune.verify.drafting.answers import BUFFERS, FACTORS, PITCHES, SIZES, Meaning
from mmatune.verify.drafting.sheet import Sheet
from mmatune.verify.drafting.survey import Survey

Meanings = dict[int, Meaning]

_INTEGERS = "|".join((*SIZES, *PITCHES, "NUMBER"))
_SCALES = "scale_a", "scale_b"
_MOST_DEPTH = 4  # times the K that it was told, which a kernel may read ahead


def _beyond_a_draft(sheet: Sheet, index: int, what: str) -> None:
    sheet.questions[f"param{index}"] = f"param{index} is {what}"


def has_structs(sheet: Sheet) -> bool:
    for index, kind in enumerate(sheet.kinds):
        if kind == "struct":
            what = f"a struct of {sheet.entry.params[index].size} bytes, which a launch.json cannot hold"
            _beyond_a_draft(sheet, index, f"{what}; wrap the kernel in one that takes its members")
    return "struct" in sheet.kinds


def untraced(sheet: Sheet) -> Meanings:
    """Those that are given, floats, and those that are never read."""
    meanings = sheet.answers.params | _floats(sheet)
    for name, value in FACTORS.items():
        if name in meanings.values():
            sheet.option(name, value, "not 1, so that a misuse shows")
    for index, declared in enumerate(sheet.entry.params):
        if sheet.kinds[index] == "unused" and index not in meanings:
            meanings[index] = None if declared.size == 8 and declared.type != "f64" else 0
            sheet.found(f"param{index}", 0, UNREAD)
    return meanings


def _floats(sheet: Sheet) -> Meanings:
    """Alpha, and then beta. One that is never read counts too, since to ignore a factor is a kernel's fault.

    Not so if it is the only one, as is common where a flag compiles its use out.
    """
    answers = sheet.answers
    declared = [index for index, each in enumerate(sheet.entry.params) if each.type in ("f32", "f64")]
    floats = [index for index in declared if index not in answers.params]
    unread = [index for index in floats if sheet.kinds[index] == "unused"]
    if len(declared) == len(unread) == 1 and not sheet.problem.beta and "alpha" not in answers.options:
        basis = "a float that is never read, and so no alpha; if it is meant as one, the kernel is wrong"
        sheet.found(f"param{unread[0]}", 0, basis, assumed=True)
        return {unread[0]: 0}
    has_beta = sheet.problem.beta or (len(floats) == 2 and (unread or "beta" in answers.options))
    names = [name for name in FACTORS if name not in answers.params.values() and (has_beta or name != "beta")]
    if len(floats) != len(names):
        for index in floats:
            sheet.ask(f"param{index}", "alpha|beta|NUMBER", "it is a float, and nothing shows which")
        return {}
    for index, name in zip(floats, names, strict=True):
        basis = "a float that is never read" if index in unread else "a float"
        sheet.found(f"param{index}", name, f"{basis}; by its place", assumed=True)
    return dict(zip(floats, names, strict=True))


def ask_for_the_rest(sheet: Sheet, meanings: Meanings) -> None:
    for index, kind in enumerate(sheet.kinds):
        if kind == "map":
            _beyond_a_draft(sheet, index, "a tensor map, which needs a trace or a launch.json by hand")
        elif kind == "pointer" and index not in meanings:
            sheet.ask(f"param{index}", "a|b|c|null", "a pointer")
        elif kind == "integer" and index not in meanings:
            sheet.ask(f"param{index}", _INTEGERS, "an integer")


def traced(sheet: Sheet, survey: Survey) -> Meanings:
    meanings = _matrices(sheet, survey) | _microscales(sheet, survey)
    for index, kind in enumerate(sheet.kinds):
        ranks = (5,) if meanings.get(index) in _SCALES else (2, 3)
        if kind == "map" and not (index in meanings and survey.rank(index) in ranks):
            _beyond_a_draft(sheet, index, "a tensor map that only a launch.json by hand can describe")
    return (
        meanings | _other_buffers(sheet, survey, meanings) | _strides(sheet, survey) | _sizes(sheet, survey)
    )


def _matrices(sheet: Sheet, survey: Survey) -> Meanings:
    bases = {"a": "read, and moves with C's rows", "b": "read, and moves with C's columns", "c": "written"}
    for name, index in survey.tensors.items():
        is_sure = name == "c" or survey.is_ordered
        sheet.found(
            f"param{index}", name, bases[name] if is_sure else "read; by its place", assumed=not is_sure
        )
    if survey.tensors["a"] > survey.tensors["b"]:
        sheet.found(
            "C", "row-major", "if yours is column-major, this is its transpose: swap M and N", assumed=True
        )
    return {index: name for name, index in survey.tensors.items()}


def _microscales(sheet: Sheet, survey: Survey) -> Meanings:
    """If just two more inputs are read, they are taken to be in the order of their factors."""
    tensors, given = survey.tensors, sheet.answers.params
    rest = sorted({*survey.first.reads} - {*tensors.values(), *given})
    if not sheet.problem.scale_format or len(rest) != 2 or "scale_a" in given.values():
        return {}
    meanings = Meanings()
    for index, name in zip(rest, _SCALES[:: 1 if tensors["a"] < tensors["b"] else -1], strict=True):
        meanings[index] = name
        sheet.found(f"param{index}", name, "read; by its place", assumed=True)
        if sheet.kinds[index] == "map":
            tensors[name] = index
    return meanings


def _other_buffers(sheet: Sheet, survey: Survey, matrices: Meanings) -> Meanings:
    first, known, meanings = survey.first, matrices | sheet.answers.params, Meanings()
    others = [index for index, kind in enumerate(sheet.kinds) if kind == "pointer" and index not in known]
    in_place = ["addend"] * (survey.output.index in first.reads)
    spare = [name for name in sheet.problem.inputs if name not in (*known.values(), *in_place)]
    for index in others:
        name = f"param{index}"
        if index in first.scratch:
            meanings[index] = "workspace"
            sheet.found(name, "workspace", "the kernel keeps its tensor maps there")
        elif index in first.writes:
            sheet.ask(name, "workspace", "it is written, and is not C; set workspace_bytes too")
        elif index not in first.reads:
            meanings[index] = None
            sheet.found(name, None, "the first CTA does not touch it", assumed=True)
        elif len(others) == len(spare) == 1:
            meanings[index] = spare[0]
            sheet.found(name, spare[0], "the one input left")
        elif (nbytes := first.reads[index].distinct_bytes) == survey.tiling.tile[1] * survey.output.size:
            sheet.ask(name, "bias", "if it is one; it has an element for each column")
        else:
            how = f"a CTA reads {nbytes} bytes of it; a scale needs scales=tensor|row|block|mx|nv"
            sheet.ask(name, "addend|bias|scale_a|scale_b|null", how)
    return meanings


def _strides(sheet: Sheet, survey: Survey) -> Meanings:
    meanings, problem, integers = Meanings(), sheet.problem, survey.integers
    for field, name in PITCHES.items():
        pointer, spec = survey.tensors[name], problem.tensor(name)
        if not 1 <= len(strides := integers.pitches.get(pointer, [])) <= 2:
            continue
        is_turned = name in survey.layouts and survey.layouts[name] != getattr(problem, f"{name}_layout")
        pitch, *rest = strides[::-1] if is_turned else strides
        meanings[pitch] = field if integers.units[pointer] == spec.dtype.bits // 8 else spec.stride_bytes
        sheet.found(f"param{pitch}", meanings[pitch], f"it spaces the lines of {name.upper()}")
        for index in rest:
            meanings[index] = 1
            sheet.found(f"param{index}", 1, f"the other stride of {name.upper()}")
    for pointer, strides in integers.pitches.items():
        for index in sorted(set(strides) - meanings.keys()):
            sheet.ask(f"param{index}", _INTEGERS, f"it is a stride of param{pointer}")
    return meanings


def _sizes(sheet: Sheet, survey: Survey) -> Meanings:
    meanings, given, depth = Meanings(), sheet.answers.params, survey.depth_read(sheet.problem) or 1
    for index in survey.integers.depths:
        if depth < _MOST_DEPTH:
            meanings[index] = "k"
            sheet.found(f"param{index}", "k", "the sums grow with it")
        else:
            sheet.ask(f"param{index}", "NUMBER", f"it counts steps of K, each of about {round(depth)}")
    known = {index: name for index, name in given.items() if name in ("m", "n")}
    unknown = [index for index in survey.integers.others if index not in given]
    sides = survey.sides(unknown, known)
    for index in unknown:
        if index in sides:
            meanings[index] = sides[index]
            sheet.found(f"param{index}", sides[index], "only then does the grid cover C")
        elif len(unknown) == 1 and not known and survey.has_fixed_n:
            meanings[index] = "m"
            sheet.found(f"param{index}", "m", "the one integer left, where N is fixed", assumed=True)
        else:
            sheet.ask(f"param{index}", _INTEGERS, "it is an integer, and the traces do not show which")
    return meanings


def encoded(sheet: Sheet, meanings: Meanings, maps: dict[int, Param]) -> tuple[Param, ...]:
    problem = sheet.problem

    def value(index: int) -> Param:
        meaning, declared = meanings[index], sheet.entry.params[index]
        if meaning is None or meaning in BUFFERS:
            return Param(pointer=cast(Any, meaning))
        if isinstance(meaning, str):
            meaning = (
                problem.tensor(PITCHES[meaning]).leading if meaning in PITCHES else getattr(problem, meaning)
            )
        if declared.type in ("f32", "f64"):
            return msgspec.convert({declared.type: meaning}, Param)
        bits = 64 if declared.size == 8 else 32
        return msgspec.convert(
            {f"u{bits}": int(cast(float, meaning)) % 2 ** min(8 * declared.size, bits)}, Param
        )

    return tuple(maps.get(index) or value(index) for index in range(len(sheet.kinds)))
