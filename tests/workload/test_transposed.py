"""The formats that hold a transposed product. Three different sizes show a swap."""

import pytest

from mmatune.errors import InputError
from tests.workload import problems, read

SCALED = "ScaledGemmTunableOp_Float8_"


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("GemmTunableOp_BFloat16_TN,tn_1280_16_1024_ld_1024_1024_1280", "16x1280x1024 bf16 -> bf16"),
        ("GemmTunableOp_Half_TN,tn_1280_16_1024,Default,0.01", "16x1280x1024 f16 -> f16"),
        ("GemmAndBiasTunableOp_Half_TN,tn_48_16_32_ld_32_32_48", "16x48x32 f16 -> f16 (bias)"),
        ("GemmTunableOp_float_NT,nt_48_16_32_ld_48_16_48", "16x48x32 tf32 -> f32 (A col, B row)"),
        ("GemmTunableOp_double_TT,tt_48_16_32_ld_32_16_48", "16x48x32 f64 -> f64 (A col, B col)"),
        ("GemmTunableOp_tf32_TN,tn_48_16_32_ld_40_64_56", "16x48x32 tf32 -> f32 (lda 64, ldb 40, ldd 56)"),
        ("GemmTunableOp_Half_TN,tn_48_1_32_ld_32_4096_1", "1x48x32 f16 -> f16"),
        (
            "GemmStridedBatchedTunableOp_Half_NN,nn_64_32_128_B_8_ld_64_128_64",
            "32x64x128 f16 -> f16 (A row, B row, batch 8)",
        ),
        (
            f"{SCALED}e5m2_Float8_e4m3fn_BFloat16_TN,tn_48_16_32_ld_32_32_48_rw_0_bias_None",
            "16x48x32 e5m2 x e4m3 -> bf16 (tensor scales)",
        ),
        (
            f"{SCALED}e4m3fnuz_Float8_e4m3fnuz_Half_TN,tn_48_16_32_ld_32_32_48_rw_1_bias_Half",
            "16x48x32 e4m3 -> f16 (row scales, bias)",
        ),
    ],
)
def test_tunableop(line, problem):
    assert problems(f"Validator,PT_VERSION,2.5.0\r\n{line}\r\n", dtype="s8", a_layout="col") == [problem]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("GemmTunableOp_c10::complex<float>_TN,tn_8_8_8", "complex<float>"),
        ("ConvTunableOp_Half_TN,tn_8_8_8", "ConvTunableOp"),
        ("GemmTunableOp_Half_TN,tn_8_8", "'tn_8_8'"),
        ("GemmTunableOp_Half_TN,nn_8_8_8", "(?=.*TN)(?=.*nn)"),
        ("GemmStridedBatchedTunableOp_Half_TN,tn_8_8_8", "batch"),
        ("GemmTunableOp_Half_TN,tn_48_16_32_ld_32_16_48", "lda is 16"),
    ],
)
def test_a_bad_line_of_tunableop(line, cause):
    with pytest.raises(InputError, match=f"f line 3: .*{cause}"):
        read(f"GemmTunableOp_Half_TN,tn_8_8_8\n\n{line}")


@pytest.mark.heavy
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("letters", ["tn", "nn", "nt", "tt"])
def test_tunableop_as_pytorch_reads_it(letters, padded, monkeypatch):
    """PyTorch's offline tuner turns a line back into the tensors of the call."""
    torch = pytest.importorskip("torch")
    from torch.cuda import tunable

    calls, create = [], tunable._create_matrices
    monkeypatch.setattr(tunable, "_create_matrices", lambda *a, **k: create(*a[:9], "cpu", **k))
    monkeypatch.setattr(torch, "mm", lambda a, b: calls.append((a, b)))
    ldb = (32 if letters[0] == "t" else 48) + (24 if padded else 0)
    lda = (16 if letters[1] == "t" else 32) + (8 if padded else 0)
    line = f"GemmTunableOp_Half_{letters.upper()},{letters}_48_16_32_ld_{ldb}_{lda}_48"
    tunable._process_single_offline_gemm(line, 0)
    ((a, b),), ours = calls, read(line).shapes[0].problem
    assert (a.shape, b.shape) == ((ours.m, ours.k), (ours.k, ours.n))
    for tensor, name, layout in ((a, "a", ours.a_layout), (b, "b", ours.b_layout)):
        assert tensor.stride() == (ours.tensor(name).leading, 1)[:: 1 if layout == "row" else -1]


def entry(**changes):
    types = {"dtype_a": "e4m3", "dtype_b": "e5m2", "dtype_d": "f16"}
    return {"m": 16, "n": 48, "k": 32, "layout": "tnt", **types, **changes}


def test_cutlass():
    assert problems([entry(), entry(layout="tnn"), entry(layout="ttn", batch_count=2, beta=1)]) == [
        "16x48x32 e4m3 x e5m2 -> f16",
        "48x16x32 e5m2 x e4m3 -> f16",
        "48x16x32 e5m2 x e4m3 -> f16 (A col, B col, batch 2, beta 1)",
    ]


@pytest.mark.parametrize("changes", [{"layout": "tn"}, {"m": 0}, {"dtype_a": None}, {"operation": "conv2d"}])
def test_a_bad_problem_of_cutlass(changes):
    with pytest.raises(InputError, match="f line 20, problem 3: "):
        read([entry(), entry(), entry(**changes)])
