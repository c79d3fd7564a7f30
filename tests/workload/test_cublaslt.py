"""cuBLASLt's log."""

import os
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from mmatune.errors import InputError
from mmatune.workload import files
from tests.workload import problems, read
from tests.workload.logs import launch, logged, matrix, traced

FP8 = {"dtype": "R_8F_E4M3"}
SCALED = "aScalePointer=0x10 bScalePointer=0x20"
MX, NV = (f"{SCALED} aScaleMode={mode} bScaleMode={mode}" for mode in ("VEC32_UE8M0", "VEC16_UE4M3"))
ALPHAS = "pointerMode=ALPHA_DEVICE_VECTOR_BETA_ZERO"


def counts(log):
    return {shape.problem.shape: shape.count(None) for shape in read(log).shapes}


def test_a_call_counts_once_whatever_else_is_logged():
    descriptors = (
        f"Adesc=[{matrix(8, 8)}] Bdesc=[{matrix(8, 8)}] Cdesc=[{matrix(8, 8)}] Ddesc=[{matrix(8, 8)}]"
    )
    call = (
        logged("Api", "cublasLtTSTMatmulAlgoGetHeuristic", descriptors)
        + logged("Info", "cublasLtMatmulAlgoGetHeuristic", "heuristicResults=[1]")
        + logged("Api", "cublasLtMatmul", "A=0X100 Adesc=0X5622 B=0X100 Bdesc=0X5623 stream=0X0")
        + launch(function="cublasLtTSTMatmul")
        + logged("Trace", "cublasLtMatrixTransform", f"A=0X1 Adesc=[{matrix(8, 8)}]")
    )
    others = b"Loading \xff\xfe 50%\r100%\n{'loss': 1}\n"
    log = others + (call + f"\x1b[1m(Worker pid=7)\x1b[0m {launch(m=1)}" + call).encode()
    found = read(log)
    assert counts(log) == {"24x768x512": 2, "1x768x512": 1}
    assert [use.where for shape in found.shapes for use in shape.uses] == ["f line 6", "f line 8"]
    assert not any("cut" in note for note in found.notes)


def test_calls_that_differ_only_in_their_addresses_are_one_row():
    (shape,) = read(
        "".join(launch(operation=f"epilogue=EPILOGUE_BIAS biasPointer={i:#x}") for i in (16, 32))
    ).shapes
    assert [use.count for use in shape.uses] == [2]


def test_a_line_cut_anywhere_is_left_out_and_spoils_no_other():
    line = launch(m=16, beta=0.25)
    for end in range(line.index("A=0X"), line.index(" outOfPlace")):
        for rest in ("", launch(), f"\n{launch()}"):
            is_whole = end > line.index("beta=") + 5 and rest.startswith("\n")  # as far as anyone can tell
            if not is_whole:
                found = read(launch() + line[:end] + rest)
                assert [(s.problem.m, s.count(None)) for s in found.shapes] == [(24, 1 + bool(rest))], end
                assert "f line 2 is cut short and left out" in found.notes


@pytest.mark.parametrize(("rows_a", "rows_b", "rows_d", "t_a", "t_b"), list(product((False, True), repeat=5)))
def test_our_product_of_the_same_memory_is_the_logged_one(rows_a, rows_b, rows_d, t_a, t_b):
    def view(memory, rows, columns, is_row_major, leading):
        strides = (leading, 1) if is_row_major else (1, leading)
        return np.lib.stride_tricks.as_strided(memory, (rows, columns), [8 * each for each in strides])

    a, b = np.random.default_rng(0).integers(99, size=(2, 200))
    stated = [
        ((5, 2) if t_a else (2, 5), rows_a, 7),
        ((3, 5) if t_b else (5, 3), rows_b, 8),
        ((2, 3), rows_d, 9),
    ]
    descriptors = [matrix(*size, more="order=ORDER_ROW" * by_rows, ld=ld) for size, by_rows, ld in stated]
    left, right = (view(x, *size, *rest) for x, (size, *rest) in zip((a, b), stated, strict=False))
    theirs, ours = np.zeros((2, 200), np.int64)
    view(theirs, 2, 3, rows_d, 9)[:] = (left.T if t_a else left) @ (right.T if t_b else right)

    (shape,) = read(traced(*descriptors, "transa=OP_T " * t_a + "transb=OP_T" * t_b)).shapes
    p, (first, second) = shape.problem, (a, b) if rows_d else (b, a)
    left, right = (
        view(first, p.m, p.k, p.a_layout == "row", p.lda),
        view(second, p.k, p.n, p.b_layout == "row", p.ldb),
    )
    view(ours, p.m, p.n, True, p.ldd)[:] = left @ right
    assert (ours == theirs).all()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {"operation": "epilogue=EPILOGUE_RELU_BIAS biasPointer=0x1 biasDataType=14"},
            "bf16 -> bf16 (bias, ReLU)",
        ),
        (
            {"operation": "epilogue=EPILOGUE_GELU smCountTarget=9", "beta": 1},
            "bf16 -> bf16 (beta 1, tanh GELU)",
        ),
        ({"beta": "?"}, "bf16 -> bf16"),
        ({"dtype": "R_16F", "out": "R_16F", "compute": "16F"}, "f16 -> f16 (f16 accumulator)"),
        ({"dtype": "R_32F", "out": "R_32F", "compute": "32F_FAST_TF32"}, "tf32 -> f32"),
        ({"dtype": "R_8I", "out": "R_32I", "compute": "32I"}, "s8 -> s32"),
        (
            {
                "dtype": "R_64F",
                "out": "R_64F",
                "compute": "64F_EMULATED_FIXEDPOINT",
                "operation": "emulationDesc=[a=b]",
            },
            "f64 -> f64",
        ),
        ({**FP8, "operation": "aScalePointer=0x0 fastAccumulationFlag=1"}, "e4m3 -> bf16"),
        ({**FP8, "operation": f"{SCALED} dScalePointer=0x1"}, "e4m3 -> bf16 (tensor scales)"),
        ({**FP8, "operation": f"{SCALED} bScaleMode=OUTER_VEC_32F"}, "e4m3 -> bf16 (row scales)"),
        (
            {**FP8, "operation": f"{SCALED} aScaleMode=BLK128x128_32F bScaleMode=VEC128_32F"},
            "e4m3 -> bf16 (block scales)",
        ),
        ({**FP8, "operation": MX}, "e4m3 -> bf16 (mx scales)"),
        ({"dtype": "R_4F_E2M1", "operation": MX}, "e2m1 -> bf16 (mx scales)"),
        ({"dtype": "R_4F_E2M1", "operation": NV}, "e2m1 -> bf16 (nv scales)"),
        ({"dtype": "R_4F_E2M1", "operation": f"{NV} {ALPHAS}"}, "e2m1 -> bf16 (nv scales, global scale)"),
        (
            {**FP8, "out": "R_8F_E4M3", "operation": f"{SCALED} dScalePointer=0x1"},
            "e4m3 -> e4m3 (tensor scales, tensor output scales)",
        ),
    ],
)
def test_what_the_operation_says(options, expected):
    assert problems(launch(**options)) == [f"24x768x512 {expected}"]


def test_the_log_overrides_options_but_for_alpha():
    assert problems(launch(), dtype="f16", bias=True, activation="silu", batch=3, alpha=2) == [
        "24x768x512 bf16 -> bf16 (alpha 2)"
    ]


def test_mixed_fp8_types_change_places():
    line = traced(matrix(32, 16, "R_8F_E4M3"), matrix(32, 8, "R_8F_E5M2"), matrix(16, 8), "transa=OP_T")
    assert problems(line) == ["8x16x32 e5m2 x e4m3 -> bf16"]


@pytest.mark.parametrize(("compute", "is_noted"), [("32F", True), ("32F_FAST_TF32", False)])
def test_tf32_is_noted_unless_it_was_asked_for(compute, is_noted):
    assert (
        any("tf32" in note for note in read(launch(dtype="R_32F", out="R_32F", compute=compute)).notes)
        == is_noted
    )


@pytest.mark.parametrize(("offset", "is_noted"), [(" stridedBatchOffset=512", False), ("", True)])
def test_a_batch(offset, is_noted):
    a = matrix(16, 32, more=f"batchCount=4{offset}")
    b, d = (matrix(rows, 8, more=f"batchCount=4 stridedBatchOffset={8 * rows}") for rows in (32, 16))
    found = read(traced(a, b, d))
    assert str(found.shapes[0].problem) == "8x16x32 bf16 -> bf16 (A row, B row, batch 4)"
    assert any("batch" in note for note in found.notes) == is_noted


SQUARE = matrix(8, 8)


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (logged("Api", "cublasLtMatmul", "A=0X1 Adesc=0X2"), "CUBLASLT_LOG_LEVEL=2"),
        (launch()[:200], "line 1, is cut short"),
        (launch(operation="epilogue=EPILOGUE_DGELU epilogueAuxLd=8"), "line 1: epilogue is 'EPILOGUE_DGELU'"),
        (launch(operation="epilogue=EPILOGUE_BIAS biasDataType=0"), "bias is 'f32'"),
        (launch(operation="fillMode=MODE_LOWER"), "fillMode"),
        (launch(operation=f"{SCALED} aScaleMode=VEC128_32F bScaleMode=BLK128x128_32F", **FP8), "scale modes"),
        (launch(operation=f"{SCALED} aScaleMode=VEC32_UE8M0 bScaleMode=VEC16_UE4M3", **FP8), "VEC32_UE8M0"),
        (launch(operation=NV, **FP8), "nv scales are for inputs of e2m1"),
        (launch(operation=f"{MX} dOutScaleMode=VEC32_UE8M0", **FP8, out="R_8F_E4M3"), "dOutScaleMode"),
        (traced(SQUARE, SQUARE, matrix(8, 8, more="order=ORDER_ROW"), f"{MX} {ALPHAS}"), "alphas"),
        (launch(dtype="C_32F"), "C_32F"),
        (launch(beta=1, c=matrix(768, 24, "R_32F")), "C is f32"),
        (launch(beta="x"), "beta is 'x'"),
        (launch(m=0), "M is 0"),
        (launch(m="9" * 5000), "not of the form"),
        (traced(SQUARE, matrix(9, 8), SQUARE), "B is 9x8"),
        (traced(matrix(8, 8, more="order=ORDER_COL32"), SQUARE, SQUARE), "ORDER_COL32"),
        (traced(matrix(8, 8, more="batchMode=GROUPED rowsArray=0x1"), SQUARE, SQUARE), "grouped"),
        (traced(SQUARE, SQUARE, matrix(8, 8, more="order=ORDER_ROW"), "epilogue=EPILOGUE_BIAS"), "along M"),
    ],
    ids=lambda value: value[:20],
)
def test_a_call_that_no_kernel_can_stand_for(log, cause):
    with pytest.raises(InputError, match=cause):
        read(log)


def test_a_log_may_be_larger_than_other_files(monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 1000)
    log = launch() * 3000 + launch(m=1)
    assert counts(log) == {"24x768x512": 3000, "1x768x512": 1}
    assert read(log).shapes[1].uses[0].where == "f line 3001"

    os.truncate("f", files.MAX_LOG_BYTES + 1)
    with pytest.raises(InputError, match=r"over 4 GiB.*tail"), files.opened(Path("f")) as file:
        next(file.blocks())
    Path("f").unlink()
