"""All that a checkpoint says of its quantisation, as one scheme for each layer or as a refusal."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmatune.errors import InputError
from mmatune.workload.models.linears import Linear, Model
from mmatune.workload.quantisation.layers import Assignment, assign
from mmatune.workload.quantisation.methods import read_section
from mmatune.workload.quantisation.microscaled import on_card, with_grouped_experts
from mmatune.workload.quantisation.schemes import Quantisation, both_narrow
from mmatune.workload.quantisation.sources import sections
from mmatune.workload.rows import Reading
from mmatune.workload.serving import Serving

_CHOOSE = "to tune every layer in a type that you choose, give --dtype, with --scales for fp8, or --weights"


def read_quantisation(
    path: Path, file: Mapping[str, Any], model: Model, scales: str, serving: Serving, reading: Reading
) -> Assignment:
    """Empty if nothing is quantised. `scales`, unless it is "none", replaces the checkpoint's."""
    try:
        found = dict(_assignments(path, file, model, scales, serving.arch, reading))
        if not found and model.stored:
            assign(Quantisation(()), model)  # which refuses weights that are stored quantised
        first, assignment = next(iter(found.items()), ("", {}))
        for other, its in found.items():
            if differing := [name for name in assignment if its[name] != assignment[name]]:
                raise InputError(f"{first} and {other} disagree on {', '.join(differing)}")
    except InputError as error:
        raise InputError(f"{error}; {_CHOOSE}") from None
    if not serving.is_dense:
        assignment = with_grouped_experts(assignment, model)
    schemes = [scheme for each in assignment.values() for scheme in each if scheme]
    if assignment and scales != "none":
        if schemes and all(scheme.weights_alone for scheme in schemes):
            weights, kind = schemes[0].weights_alone, "fp4" if schemes[0].dtype else "16-bit"
            raise InputError(
                f"--scales is for fp8 activations, and the file has {weights} weights under {kind} ones; "
                "give --dtype too, to replace its quantisation"
            )
        reading.note("--scales replaces the file's scales")
    for scheme in schemes:
        if scheme.note:
            reading.note(scheme.note)
    for linear in model.linears if assignment else ():
        if any(
            each and each.dtype and _fuses_within_a_block(model, linear, each.block)
            for each in assignment[linear.name]
        ):
            reading.note(
                f"the projections of {linear.name} meet inside a scale block, "
                "so its weights must be quantised again once they are fused"
            )
    return assignment


def integer_bits(path: Path, file: Mapping[str, Any]) -> int:
    """Of the integers that are packed into words, whose shapes do not tell."""
    groups = (group for section in sections(path, file) for group in read_section(section).groups)
    formats = {group.scheme.weights for group in groups} & {"int4", "s8"}
    if len(formats) != 1:
        raise InputError(
            "the weights are packed into words, and no config gives them one width of 4 or 8 bits"
        )
    return 4 if "int4" in formats else 8


def require_whole_blocks(model: Model, assignment: Assignment) -> None:
    if cuts := _cuts(model, assignment):
        has_weights = any(scheme and scheme.weights_alone for each in assignment.values() for scheme in each)
        others = "--weights with a smaller --group-size" if has_weights else "other --scales"
        ep = f", --ep {model.tp} to keep each expert whole" if "expert_" in cuts else ""
        raise InputError(f"{cuts}; choose a --tp that leaves them whole{ep}, or {others}")


def _assignments(
    path: Path, file: Mapping[str, Any], model: Model, scales: str, arch: str, reading: Reading
) -> Iterator[tuple[str, Assignment]]:
    for section in sections(path, file):
        quantisation = on_card(read_section(section), arch)
        is_for_experts = any(group.only_experts for group in quantisation.groups)
        if is_for_experts and all(linear.part != "experts" for linear in model.linears):
            raise InputError(f"{section} gives experts mxfp4 weights, and this model has none")
        if quantisation.groups:
            yield str(section), _served(_with_scales(quantisation, scales), model)
            if section.file:
                reading.note(f"the quantisation is read from {section.file}")


def _with_scales(quantisation: Quantisation, scales: str) -> Quantisation:
    groups = (
        replace(group, scheme=both_narrow(scales, group.scheme.dtype))
        if group.scheme.dtype and group.scheme.dtype != "e2m1" and scales != "none"
        else group
        for group in quantisation.groups
    )
    return replace(quantisation, groups=tuple(groups))


def _served(quantisation: Quantisation, model: Model) -> Assignment:
    """A method that is refused is named first, since mending its lists would not help."""
    try:
        assignment = assign(quantisation, model)
    except InputError as error:
        refusals = [group.scheme.refusal for group in quantisation.groups if group.scheme.refusal]
        raise InputError("; also, ".join([*refusals[:1], str(error)])) from None
    for schemes in assignment.values():
        for scheme in schemes:
            if scheme and scheme.refusal:
                raise InputError("; also, ".join(filter(None, (scheme.refusal, _cuts(model, assignment)))))
    return assignment


def _cuts(model: Model, assignment: Assignment) -> str | None:
    found = {
        each: None
        for linear in model.linears
        for scheme in assignment.get(linear.name, ())
        if scheme and (each := _cut(linear, scheme.block))
    }
    return f"--tp {model.tp} cuts through scales: {'; '.join(found)}" if found else None


def _cut(linear: Linear, block: tuple[int, int]) -> str | None:
    """What tensor parallelism cuts, in words. Each fused projection is shared out by itself."""
    block_n, block_k = block
    unit = f"groups of {block_k}" if block_n == 1 else f"scale blocks of {block_n}x{block_k}"
    if linear.k_cut and linear.k % block_k:
        return f"{linear.name} has K = {linear.k} on a rank, in {unit}"
    for projection in linear.projections:
        if projection.cut and projection.n % block_n:
            share = " for one projection" if len(linear.projections) > 1 else ""
            return f"{linear.name} has N = {projection.n}{share} on a rank, in {unit}"
    return None


def _fuses_within_a_block(model: Model, linear: Linear, block: tuple[int, int]) -> bool:
    """Projections of one module already share their blocks."""
    modules: Counter[str] = Counter()
    for projection in linear.projections:
        modules[model.spellings[0].name(projection.role, 0, 0)] += projection.n
    return any(n % block[0] for n in list(modules.values())[:-1])
