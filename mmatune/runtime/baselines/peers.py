"""Which baselines can do exactly the work of a problem. Importing this module does not touch CUDA.

A peer that did less would flatter itself, and one that needed a second kernel would flatter us. The exception
is an activation that its library has no way to fuse, since whoever uses the library pays for that launch too, and
so it is with all that surrounds a grouped product. A library may still refuse at run time what passes here, and
whatever it computes is checked before it is timed.

No library here has quantised weights. One that is given them dequantised does other work, so it has another name.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from mmatune.arithmetic import ceil_div
from mmatune.isa.types import E2M1, F16, FP8, TYPES
from mmatune.problem import SCALE_BLOCK, Problem
from mmatune.runtime.dequantised import dequantised

DEQUANTISED = "-dequantised"
GROUPED = ("grouped-mm", "deepgemm")
BASELINES = (
    *("cublas", "cublas-fast-accum", "cublaslt", "triton", *GROUPED),
    *(name + DEQUANTISED for name in ("cublas", "cublaslt", "grouped-mm")),
)
_DEEPGEMM_ROWS = 128  # each of its groups starts on a multiple of this
WORKSPACE_BYTES = 32 * 2**20  # what NVIDIA advises for cuBLAS on Hopper

# By our name, each activation that a library fuses: the part of a cublasLtEpilogue_t, and PyTorch's function.
CUBLASLT_ACTIVATIONS = {"relu": "RELU", "gelu_tanh": "GELU"}
PYTORCH_ACTIVATIONS = {"relu": "_addmm_activation"}

# The outputs that cuBLAS has for an input and an accumulator.
_OUTPUTS = {
    ("f16", "f16"): ("f16",),
    ("f16", "f32"): ("f16", "f32"),
    ("bf16", "f32"): ("bf16", "f32"),
    ("tf32", "f32"): ("f32",),
    ("f64", "f64"): ("f64",),
    ("s8", "s32"): ("s32",),
    **{(narrow, "f32"): ("f16", "bf16", "f32") for narrow in (*FP8, E2M1.name)},
}


def peers(problem: Problem) -> tuple[str, ...]:
    """What a search's winner is timed beside: cuBLAS through PyTorch, or else cuBLASLt.

    cuBLAS promotes fp8 sums unless it is told to be fast, so both ways are timed. If no library has the
    problem, the answer is still "cublas", whose refusal gives the reason.
    """
    if problem.weights:
        return tuple(name + DEQUANTISED for name in peers(dequantised(problem)))
    if problem.groups:
        return ("deepgemm" if problem.scales == "block" else "grouped-mm",)
    able = tuple(name for name in ("cublas", "cublas-fast-accum") if not refusal(name, problem))
    return able or (("cublas",) if refusal("cublaslt", problem) else ("cublaslt",))


def counterparts(names: Sequence[str], problem: Problem) -> tuple[str, ...]:
    """The problem's `peers`, with what stands for these dense baselines. The first of those stays first."""
    if problem.groups:
        return peers(problem)
    if problem.weights:
        names = [name + DEQUANTISED for name in names if name + DEQUANTISED in BASELINES]
    return tuple(dict.fromkeys((*names[:1], *peers(problem), *names)))


def refusal(name: str, problem: Problem) -> str | None:
    """Why the named baseline cannot do this problem, if it cannot."""
    if name.endswith(DEQUANTISED):
        if not problem.weights:
            return "the weights are not quantised"
        return refusal(name.removesuffix(DEQUANTISED), dequantised(problem))
    if problem.weights:
        return f"{name} has no {problem.weights} weights"
    if name in GROUPED:
        return _grouped(name, problem)
    if problem.groups:
        return f"{name} has no grouped product"
    if name == "triton":
        return _triton(problem)
    if name == "cublas-fast-accum" and problem.a not in FP8:
        return "fast accumulation applies only to fp8"
    if name == "cublas-fast-accum" and (problem.scales == "block" or problem.scale_format):
        return "cuBLAS has no fast accumulation with block scales"
    if problem.out in FP8:
        return "no cuBLAS baseline writes fp8: the library multiplies by a given scale, and PyTorch has no quantiser"
    product = product_of(name, problem)
    if name == "cublaslt" and product.beta and product.ldd != problem.ldd:
        return "the product ahead of a separate activation has no padding, and so cannot have a padded addend"
    return _types(product) or _fusion(product) or (None if name == "cublaslt" else _pytorch(product))


def refusal_on(arch: str, name: str, problem: Problem) -> str | None:
    """The same, on one card."""
    if name in ("cublas", "cublaslt") and problem.scales == "block" and arch != "sm_90a":
        return refusal(name, problem) or "cuBLAS has 128x128 block scales only on Hopper"
    return refusal(name, problem)


def product_of(name: str, problem: Problem) -> Problem:
    """What a cuBLAS baseline asks of its library. If that is not the whole problem, the activation follows."""
    activation, fused = (
        problem.epilogue.activation,
        CUBLASLT_ACTIVATIONS if name == "cublaslt" else PYTORCH_ACTIVATIONS,
    )
    if not (activation and activation.is_curved) or activation.name in fused:
        return problem
    in_place = name != "cublaslt" and not activation.gating
    return replace(problem, activation=None, ldd=problem.ldd if in_place else None)


def _types(p: Problem) -> str | None:
    if not (p.a == p.b or {p.a, p.b} == set(FP8)) or all(p.a != a for a, _ in _OUTPUTS):
        return f"there is no cuBLAS baseline for {p.a} x {p.b}"
    if (p.a, p.acc) not in _OUTPUTS:
        return f"cuBLAS does not accumulate {p.a} in {p.acc}"
    if p.out not in _OUTPUTS[p.a, p.acc]:
        sums = " from sums in f16" if p.acc == "f16" else ""
        return f"cuBLAS does not write {p.a} products as {p.out}{sums}"
    if p.a == p.b == "e5m2":
        return "cuBLAS does not multiply e5m2 by e5m2"
    if p.a in FP8 and (p.a_layout, p.b_layout) != ("row", "col"):
        return "the cuBLAS baselines take fp8 only with a row-major A and a column-major B"
    if p.a == E2M1.name and not p.scale_format:
        return "cuBLAS multiplies e2m1 only with block scales"
    if p.scale_layout != "tiled":
        return f"cuBLAS reads {p.scales} scales only in the tiled layout"
    return None


def _fusion(p: Problem) -> str | None:
    activation = p.epilogue.activation
    if activation and activation.name not in CUBLASLT_ACTIVATIONS:
        return f"the cuBLAS baselines do not fuse {activation.name}"
    if p.acc == "s32" and (p.bias or activation):
        return "cuBLAS has no bias or activation for integers"
    if p.acc == "f16" and any(F16.encode(factor).item() != factor for factor in (p.alpha, p.beta)):
        return "with sums in f16, cuBLAS would round alpha and beta to f16"
    if TYPES[p.a].is_narrow and p.bias and p.out == "f32":
        return "cuBLAS has no f32 bias for fp8 or fp4"
    if p.global_scale:
        return "the cuBLAS baselines have no global scale for each column beside block scales"
    if p.scales != "none" and p.batch > 1:
        return "the cuBLAS baselines take scales only for a single product"
    if p.scales == "block" and (p.m % 4 or p.n % 4 or ceil_div(p.k, SCALE_BLOCK) % 4):
        return (
            "cuBLAS reads these block scales only when M, N and the number of blocks in K are multiples of 4"
        )
    return None


def _pytorch(p: Problem) -> str | None:
    activation = p.epilogue.activation
    if activation and activation.name not in PYTORCH_ACTIVATIONS:
        return f"PyTorch does not fuse {activation.name}"
    if p.beta:
        return "PyTorch would copy the addend to the output in a kernel of its own"
    if TYPES[p.a].is_narrow:
        if p.batch > 1 or p.alpha != 1 or activation:
            return "PyTorch's scaled product has no batch, alpha or activation"
        if p.a == E2M1.name and (p.n % 16 or p.k % 32):
            return "PyTorch takes e2m1 only when N is a multiple of 16, and K of 32"
        return "PyTorch takes fp8 only when N and K are multiples of 16" if p.n % 16 or p.k % 16 else None
    if p.a == "s8":
        if p.batch > 1 or p.alpha != 1 or p.ldd:
            return "PyTorch's int8 product has no batch, alpha or padded output"
        fits = p.m > 16 and not (p.n % 8 or p.k % 8)
        return None if fits else "PyTorch takes int8 only when M is over 16, and N and K are multiples of 8"
    if activation and not p.bias:
        return f"PyTorch fuses {activation.title} only together with a bias"
    widened = p.out == "f32" and p.a != "tf32"
    if p.bias and (p.batch > 1 or p.ldd or widened or min(p.n, p.k) == 1):
        return "PyTorch fuses a bias only into one unpadded output of the inputs' type, with N and K over 1"
    return None


def _grouped(name: str, p: Problem) -> str | None:
    title = "DeepGEMM" if name == "deepgemm" else "PyTorch's grouped product"
    if not p.groups:
        return f"{name} is for grouped products"
    if p.a != p.b or p.a not in ("bf16", "f16", "e4m3") or p.acc != "f32":
        return f"{title} does not multiply {p.a} by {p.b} with sums in {p.acc}"
    if p.out != (out := "bf16" if p.a in FP8 else p.a):
        return f"{title} writes {p.a} products only as {out}"
    if p.alpha != 1:
        return f"{title} has no alpha"
    if any(p.tensor(factor).stride_bytes % 16 for factor in "ab"):
        return f"{title} takes only rows that are whole multiples of 16 B apart"
    if p.a in FP8 and (p.b_layout != "col" or p.n % 16 or p.k % 16):
        return f"{title} takes fp8 only with a column-major B, and N and K that are multiples of 16"
    if name != "deepgemm":
        return None if p.scales in ("none", "row") else f"{title} has row scales, and not {p.scales} scales"
    if p.scales != "block":
        return "DeepGEMM takes only e4m3 with block scales"
    if any(count % _DEEPGEMM_ROWS for count in p.counts):
        return f"DeepGEMM needs each group padded to a multiple of {_DEEPGEMM_ROWS} rows, and these are not"
    return None


def _triton(p: Problem) -> str | None:
    inputs = {p.a, p.b}
    if not (inputs <= set(FP8) or inputs in ({"f16"}, {"bf16"})):
        return f"there is no Triton baseline for {p.a} x {p.b}"
    if p.acc != "f32" or p.out not in ("f16", "bf16", "f32"):
        return "the Triton baseline accumulates in f32, and writes f16, bf16 or f32"
    if not p.epilogue.is_identity or p.scale_format or p.batch > 1 or p.lda or p.ldb or p.ldd:
        return "the Triton baseline has no batch, padded rows, scales, alpha, beta, bias or activation"
    return None
