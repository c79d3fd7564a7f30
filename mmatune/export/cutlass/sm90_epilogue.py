"""A fused epilogue as a tree of CUTLASS's visitors, with the nested braces that are its arguments."""

from typing import NamedTuple

from mmatune.export.cutlass.spelling import functors
from mmatune.problem import Problem


class Node(NamedTuple):
    type: str
    arguments: str = "{}"


class Step(NamedTuple):
    """A type of the header, and the variable that holds its arguments."""

    name: str
    variable: str
    operation: str
    inputs: list[Node]


def _vector(along_n: bool, element: str, pointer: str, batch_stride: str) -> Node:
    kind, stride = ("Row", "cute::_0, cute::_1") if along_n else ("Col", "cute::_1, cute::_0")
    return Node(
        f"fusion::Sm90{kind}Broadcast<0, TileShape, {element}, ElementCompute, cute::Stride<{stride}, int64_t>>",
        f"{{static_cast<{element} const *>({pointer}), {element}(0), {{{{}}, {{}}, {batch_stride}}}}}",
    )


def _scalar(value: str) -> Node:
    return Node("fusion::Sm90ScalarBroadcast<ElementCompute>", f"{{{{{value}}}}}")


def _scale(problem: Problem, tensor: str, swap: bool) -> Node:
    if problem.scales == "row":
        along_n = (tensor == "b") != swap
        return _vector(along_n, "float", f"x.scale_{tensor}", "x.m" if tensor == "a" else "x.n")
    return Node(
        "fusion::Sm90ScalarBroadcast<float, cute::Stride<cute::_0, cute::_0, int64_t>>",
        f"{{{{}}, {{static_cast<float const *>(x.scale_{tensor})}}, {{{{{{}}, {{}}, 1}}}}}}",
    )


def fusion_steps(problem: Problem, swap: bool) -> list[Step]:
    """Each takes the result of the one before as its last input. The last is named `Fusion`."""
    steps: list[tuple[str, str, list[Node]]] = []
    if problem.scales in ("tensor", "row"):
        steps += [(f"Scaled{t.upper()}", "multiplies", [_scale(problem, t, swap)]) for t in "ab"]
    steps.append(("Product", "multiplies", [_scalar("x.alpha")]))
    if problem.beta:
        addend = Node("fusion::Sm90SrcFetch<ElementC>")
        steps.append(("Sum", "homogeneous_multiply_add", [_scalar("x.beta"), addend]))
    if problem.bias:
        steps.append(("Biased", "plus", [_vector(not swap, "ElementD", "x.bias", "0")]))
    if activation := functors(problem):
        steps.append(("Activated", f"epilogue::thread::{activation.alone}", []))

    chain, last = [], Node("fusion::Sm90AccFetch")
    for step, operation, inputs in steps:
        name = "Fusion" if step == steps[-1][0] else step
        chain.append(Step(name, f"{name.lower()}_arguments", operation, [*inputs, last]))
        last = Node(name, chain[-1].variable)
    return chain
