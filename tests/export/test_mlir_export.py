import re
import subprocess
from collections import Counter

import pytest

from mmatune.config import Config
from mmatune.errors import NoAnswerError
from mmatune.export.accuracy import ErrorBudget
from mmatune.export.mlir.files import mlir_files
from mmatune.isa.instructions import instructions
from mmatune.problem import parse_problem
from tests.export.winners import LAYOUTS, pinned, result_for


def texts(dtype, gpu, settings, **options):
    export = mlir_files(ErrorBudget(pinned(parse_problem("512x768x1024", dtype, **options), gpu, settings)))
    return export.files["layouts.ttgir"].decode(), export.files["instruction.mlir"].decode(), export.dropped


def test_wgmma():
    layouts, op, dropped = texts("bf16", "h100", "tile=128x256x64 warps=8x1 l2_hint=a", b_layout="row")
    assert "warpsPerCTA = [8, 1], instrShape = [16, 256, 16]" in layouts
    assert "#shared_b = #ttg.nvmma_shared<{swizzlingByteWidth = 128, transposed = false" in layouts
    assert "nvgpu.warpgroup.mma %a, %b, %c {transposeB}" in op
    assert "l2_hint=a is dropped" in layouts
    assert "l2_hint=a is dropped" in dropped[0]
    assert all(re.search("No .*promise", text) for text in (layouts, op))


def test_a_swapped_product_has_its_operands_exchanged():
    _, op, _ = texts("e4m3", "h100", "swap=yes", b_dtype="e5m2")
    assert re.findall(r"x(f8\w+), 3", op) == ["f8E5M2", "f8E4M3FN"]


@pytest.mark.parametrize(
    ("dtype", "gpu", "settings", "written", "said"),
    [
        ("f16", "a100", "family=wmma", "gpu.subgroup_mma_compute", "family=wmma becomes mma"),
        ("bf16", "a100", "family=wmma", "nvgpu.mma.sync (", r"gpu\.mma_matrix .*bf16"),
        ("s8", "h100", "family=wgmma", "mmaShape = [16, 8, 32]", r"nvgpu\.warpgroup\.mma .*s8 .*s32"),
        ("u8", "a100", "family=mma", "vector<4x4xui8>", r"nvgpu\.mma\.sync .*u8 .* signed"),
        ("s4", "a100", "family=mma", "mmaShape = [16, 8, 64]", r"layouts\.ttgir: .*empty"),
        ("e4m3", "l40s", "family=mma", "No operation", r"instruction\.mlir: .*empty"),
    ],
)
def test_what_a_dialect_lacks_is_said(dtype, gpu, settings, written, said):
    _, op, dropped = texts(dtype, gpu, settings)
    assert written in op
    assert any(re.search(said, line) for line in dropped), dropped


def test_a_problem_that_no_dialect_has_is_refused():
    with pytest.raises(NoAnswerError, match=r"nvgpu\.mma\.sync.*tl\.dot.*s8 and u8"):
        texts("s8", "a100", "family=mma", b_dtype="u8")


def every_instruction():
    for i in instructions("sm_90a"):
        if i.n in (8, 16, 24, 32, 256):
            for a_layout, b_layout in LAYOUTS[: 1 if i.family == "mma" else None]:
                options = {"b_dtype": i.b, "acc": i.acc, "a_layout": a_layout, "b_layout": b_layout}
                yield (
                    parse_problem("512x768x1024", i.a, **options),
                    Config(i.family, i.shape, i.shape, (4, 1), 0, None, 2),
                )


@pytest.mark.heavy
def test_mlir_opt_accepts_every_operation_and_lowers_it_to_the_winners_instruction(mlir_opt, monkeypatch):
    monkeypatch.setattr("mmatune.export.mlir.files.refusal", lambda *_: "not asked for")
    cases = []
    for problem, config in every_instruction():
        try:
            export = mlir_files(ErrorBudget(result_for(problem, "h100", [config])))
        except NoAnswerError:
            assert problem.a != problem.b or problem.a in ("e4m3", "e5m2")
        else:
            cases.append((problem, config, export.files["instruction.mlir"].decode()))

    def run(*flags):
        text = "// -----\n".join(case[2] for case in cases)
        done = subprocess.run(
            [mlir_opt, "--split-input-file", *flags], input=text, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[:2000]
        return done.stdout.split("// -----")

    tally = Counter(re.search(r"= (nvgpu\.\S+|gpu\.subgroup_mma_compute)", part)[1] for part in run())
    assert len(tally) == 3
    assert min(tally.values()) >= 30, tally

    cases = [case for case in cases if "nvgpu.warpgroup.mma %a" in case[2]]
    for (problem, config, _), lowered in zip(cases, run("--convert-nvgpu-to-nvvm"), strict=True):
        a, b = (problem.a_layout, problem.b_layout) if problem.a in ("f16", "bf16") else ("row", "col")
        (line,) = re.findall(r"nvvm\.wgmma\.mma_async .*", lowered)
        assert "<m = {}, n = {}, k = {}>".format(*config.instr) in line
        assert f"A[<{problem.a}>, <one>, <{a}>], B[<{problem.b}>, <one>, <{b}>]" in line
