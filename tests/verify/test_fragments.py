import random
import re
import subprocess
from collections import Counter

import pytest

from mmatune.errors import InputError
from mmatune.isa.instructions import ARCHS, instructions
from mmatune.isa.types import TYPES
from mmatune.verify.fragments import check_fragments

REFUSED = [
    ((16, 8, 16), "f16", {"a": (4, 4)}, "element_count", "^A .* 256 .* 512"),
    ((16, 8, 16), "f16", {"a": (2, 4)}, "vector_shape", "^A .* 4x2.* 2x4"),
    ((8, 8, 4), "f64", {"c": (2, 1)}, "vector_shape", "^C .* 1x2.* 2x1"),
    ((16, 8, 4), "tf32", {"c": (4, 1)}, "vector_shape", "^C .* 2x2.* 4x1"),
    ((16, 8, 16), "f16", {"b": (4,)}, "vector_rank", "^B .* 2x2.* 4$"),
    ((16, 8, 16), "f16", {"b_dtype": "bf16"}, "same_type", " f16 .* bf16"),
]


@pytest.mark.parametrize(("instr", "dtype", "given", "rule", "reason"), REFUSED)
def test_refusals_give_their_reason(instr, dtype, given, rule, reason):
    verdict = check_fragments(instr, dtype, **given)
    (broken,) = verdict.mlir_broken
    assert (verdict.legal, broken.rule, verdict.disagreement) == (False, rule, None)
    assert re.search(reason, broken.detail)


@pytest.mark.parametrize(
    ("instr", "dtype", "vectors"),
    [
        ((16, 8, 16), "f16", ((4, 2), (2, 2), (2, 2))),
        ((8, 8, 4), "f64", ((1, 1), (1, 1), (1, 2))),
        ((16, 8, 4), "tf32", ((2, 1), (1, 1), (2, 2))),
        ((16, 8, 64), "s4", ((4, 8), (2, 8), (2, 2))),
    ],
)
def test_operands_that_are_left_out_are_filled_in(instr, dtype, vectors):
    verdict = check_fragments(instr, dtype)
    assert (verdict.legal, verdict.a, verdict.b, verdict.c) == (True, *vectors)


@pytest.mark.parametrize("arch", ARCHS)
def test_mlir_lacks_only_fp8_mixed_types_and_the_shallow_f16(arch):
    for i in (i for i in instructions(arch) if i.family == "mma" and not {i.a, i.b} & {"e2m3", "e3m2"}):
        verdict = check_fragments(i.shape, i.a, b_dtype=i.b, acc=i.acc, arch=arch)
        lacking = i.a != i.b or i.a in ("e4m3", "e5m2", "e2m1") or (i.a, i.k) == ("f16", 4)
        assert (verdict.ptx_broken, bool(verdict.mlir_broken)) == ((), lacking), i
        assert (verdict.disagreement or "").startswith("PTX has") == lacking


@pytest.mark.parametrize(
    ("instr", "dtype", "given", "rule"),
    [
        ((16, 16, 16), "f16", {}, "instruction"),
        ((16, 8, 8), "f64", {"arch": "a100"}, "architecture"),
        ((16, 8, 16), "bf16", {"acc": "f16"}, "types"),
        ((16, 8, 8), "f32", {}, "types"),
    ],
)
def test_mlir_accepts_what_ptx_does_not(instr, dtype, given, rule):
    verdict = check_fragments(instr, dtype, **given)
    assert (verdict.legal, verdict.mlir_broken, verdict.ptx_broken[0].rule) == (False, (), rule)
    assert verdict.disagreement.startswith("MLIR's nvgpu.mma.sync accepts")


@pytest.mark.parametrize(("arch", "rules"), [("sm_120a", []), ("sm_100a", ["architecture"])])
def test_ptx_has_block_scaled_instructions_on_one_architecture(arch, rules):
    for instr, dtype, scales in (((16, 8, 64), "nvfp4", "none"), ((16, 8, 32), "e4m3", "mx")):
        verdict = check_fragments(instr, dtype, scales=scales, arch=arch)
        assert [each.rule for each in verdict.ptx_broken] == rules


@pytest.mark.parametrize(
    "change",
    [{"instr": (16, 8)}, {"a": (0, 2)}, {"b": ()}, {"c": "2x2"}, {"dtype": "f17"}, {"arch": "sm_75"}],
)
def test_bad_input(change):
    with pytest.raises(InputError):
        check_fragments(**{"instr": (16, 8, 16), "dtype": "f16"} | change)


OF_MLIR = [name for name in TYPES if name != "e2m1"]  # which cannot be a problem's accumulator


def random_verdict(rng):
    """Mostly a sound op, with a few things spoilt."""
    dtype = rng.choice(OF_MLIR)
    depth = 4 if dtype == "f64" else 128 // TYPES[dtype].bits
    instr = (rng.choice((8, 16, 16, 24, 32)), rng.choice((8, 8, 16)), depth * rng.choice((1, 2, 3, 4)))
    sound = check_fragments(instr, dtype)
    given = {"a": sound.a, "b": sound.b, "c": sound.c}
    for name, (rows, row) in list(given.items()):
        spoilt = [
            (row, rows),
            (rows * row, 1),
            (1, rows * row),
            (rows + 1, row),
            (rows, 2 * row),
            (rows * row,),
        ]
        given[name] = rng.choice(spoilt) if rng.random() < 0.25 else (rows, row)
    if rng.random() < 0.15:
        instr = tuple(extent // rng.choice((1, 2)) for extent in instr)
    types = {name: rng.choice(OF_MLIR) for name in ("b_dtype", "acc") if rng.random() < 0.15}
    return check_fragments(instr, dtype, **given, **types)


# How mlir-opt words each of our rules. It has no rule about tiles: a count or a shape is wrong instead.
SIGNS = {
    "same_type": r"same element type",
    "element_type": r"expected input data type",
    "tiles": r"warp-wide|to be shaped",
    "vector_rank": r"matrix{0} must be 2 dim",
    "element_count": r"expected {3} warp-wide matrix {0}",
    "vector_shape": r"matrix {0} to be shaped \({3}\)",
}


def expected_message(verdict):
    first = verdict.mlir_broken[0]
    words = [word.rstrip(";").replace("x", " x ") for word in first.detail.split()]
    return SIGNS[first.rule].format(*words) + ("|2 dimensional" if first.rule == "tiles" else "")


@pytest.mark.heavy
def test_the_real_verifier_gives_the_same_verdicts_for_the_same_reasons(mlir_opt):
    rng = random.Random(0)
    verdicts = [check_fragments(instr, dtype, **given) for instr, dtype, given, *_ in REFUSED]
    verdicts += [random_verdict(rng) for _ in range(800)]
    table = [i for i in instructions("sm_90a") if i.family == "mma"]
    verdicts += [v for i in table if (v := check_fragments(i.shape, i.a, b_dtype=i.b, acc=i.acc)).mlir]

    def function(op):
        a, b, c, _ = re.findall(r"vector<\w+>", op)
        return f"func.func @f(%a: {a}, %b: {b}, %c: {c}) {{ {op} return }}\n"

    text = "// -----\n".join(function(verdict.mlir) for verdict in verdicts)
    done = subprocess.run([mlir_opt, "--split-input-file"], input=text, capture_output=True, text=True)
    # Op number i is on line 2i + 1.
    found = re.findall(r"^<stdin>:(\d+):\d+: error: (.*)", done.stderr, re.MULTILINE)
    errors = {int(line) // 2: message for line, message in found}
    for index, verdict in enumerate(verdicts):
        assert (index in errors) == bool(verdict.mlir_broken), (verdict, errors.get(index))
        assert index not in errors or re.search(expected_message(verdict), errors[index]), (
            verdict,
            errors[index],
        )
    tally = Counter(verdict.mlir_broken[0].rule if verdict.mlir_broken else "ok" for verdict in verdicts)
    print(len(verdicts), tally)
    assert min(tally[name] for name in (*SIGNS, "ok")) >= 20
