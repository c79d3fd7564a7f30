import re
from pathlib import Path

import pytest

from mmatune.errors import InputError
from mmatune.problem import RELU
from mmatune.workload.reading import read_workload
from mmatune.workload.serving import Serving
from tests.workload import problems, read, reading

QKV = "16x1280x4096 bf16 -> bf16"


@pytest.mark.parametrize(
    "text",
    [
        "m,n,k\n16,1280,4096",
        "\ufeffM,K,N\r\n16,4096,1280\r\n\r\n",
        "m,n,k\r16,1280,4096\r",
        "K\tM (tokens)\tN\n4096\t16\t1280\n",
        "sep=;\nm;n;k;\n16,0;1.280;4 096;\n;;;\n",
        'Our shapes, for m n and k\n\n"M", "N", "K"\n16.0, "1,280", "4,096.00"\n',
        "| m | n | k |\n|---|--:|---|\n| 16 | 1280 | 4096 |\n",
        "# m  n     k\n 16  1280  4096\n",
        '# it\'s 5" wide\nm,n,k\n# one " mark\n#8,8,8\n16,1280,4096\nm,n,k\n',
        "name,m,n,k\n#1,16,1280,4096\n#old,8,8,8\nTotal,16,1281,4097\n",
        ",shape\n0,16 \u00d7 1280 \u00d7 4096\n",
        "# decode\n16x1280x4096\n",
        "name,Shape (MxKxN)\nmkn,16x4096x1280\n",
        "# once MxNxK\nshape (n, k, m)\tcount\n1280x4096x16\t2\n",
        "# as M x N x K\n16x1280x4096\n",
        "# MxKxN\nm,k,n\n16,4096,1280\n",
    ],
)
def test_tables_as_they_are_saved(text):
    assert problems(text) == [QKV]


def test_every_column_and_the_defaults_for_empty_cells():
    text = (
        "m;n;k;Type;B dtype;out;A layout;b_layout;batch;alpha;beta;bias;ReLU;lda;ldb;ldd;scales;acc\n"
        "16;32;64;fp8;e5m2;torch.float32;Column-major;row;3;0,5;2;TRUE;no;24;40;48;row;f16\n"
        "16;32;64\n"
        "16;32;64;bf16\n"
    )
    assert problems(text, dtype="e5m2", relu=True, scales="tensor") == [
        "16x32x64 e4m3 x e5m2 -> f32 (A col, B row, f16 accumulator, batch 3, lda 24, ldb 40, ldd 48, "
        "row scales, alpha 0.5, beta 2, bias)",
        "16x32x64 e5m2 -> bf16 (tensor scales, ReLU)",
        "16x32x64 bf16 -> bf16 (ReLU)",
    ]
    assert problems("m,n,k,layout\n1,2,3,col/row") == ["1x2x3 bf16 -> bf16 (A col, B row)"]


def test_an_activation_column_replaces_the_default_unless_it_is_empty():
    text = "m,n,k,Activation\n1,2,3,ReLU\n1,2,4,none\n1,2,5,\n1,2,6,-\n"

    def has_relu(**defaults):
        return [shape.problem.epilogue.activation == RELU for shape in read(text, **defaults).shapes]

    assert has_relu() == [True, False, False, False]
    assert has_relu(relu=True) == [True, False, True, False]
    assert problems("m,n,k,activation,relu\n1,2,3,relu,yes") == problems("m,n,k,relu\n1,2,3,yes")


def test_a_relu_column_replaces_a_default_activation():
    Path("f").write_text("m,n,k,relu\n1,2,3,no\n1,2,4,yes\n1,2,5,\n")
    workload, _ = read_workload([Path("f")], (), {"activation": "ReLU"}, Serving((), None, False))
    assert [shape.problem.epilogue.activation for shape in workload.shapes] == [None, RELU, RELU]


@pytest.mark.parametrize(
    ("cells", "named"), [("wobble,", "'wobble'"), ("relu,no", "'no'.*'relu'"), ("none,yes", "'yes'.*'none'")]
)
def test_an_unknown_or_contradicted_activation_is_named(cells, named):
    with pytest.raises(InputError, match=f"^f line 2: .*{named}"):
        read(f"m,n,k,activation,relu\n1,2,3,{cells}")


def test_duplicates_merge_and_their_counts_add():
    text = 'name,m,n,k,dtype,lda,count\nq,1,2,8,bf16,,"1,000"\nup,2,1,8\nv,1,2,8,bfloat16,8,\n'
    first, second = read(text).shapes
    assert (first.name, first.count(None), second.count(None)) == ("q, v", 1001, 1)
    assert [use.where for use in first.uses] == ["f line 2", "f line 4"]


def test_what_is_left_out_is_said():
    column, row = read("m,n,k,us\n1,2,3,16\nTotal,2,3\n").notes
    assert re.match("f line 1 .*'us'", column) and re.match("f line 3 .*total", row)


def test_a_remark_in_brackets_is_honoured_or_noted():
    found = read("M (tokens),n,k,dtype (out),Layout (B)\n1,2,3,f32,row\n")
    assert str(found.shapes[0].problem) == "1x2x3 bf16 -> f32 (A row, B row)"
    (note,) = found.notes
    assert note.startswith("f line 1 ") and re.findall("'(.*?)'", note) == ["M (tokens)"]


def test_every_bad_row_is_named_by_the_line_that_it_starts_on():
    rows = {
        "a,0,8,8": "M is '0'",
        "a,8,-8,8": "N is '-8'",
        "a,8,8,2.5": "K is '2.5'",
        "a,8,8,4.096": "K is '4.096'",
        "a,8,8,32.000": "32 or 32000",
        "a,8,8,1.31E+05": r"K is '1.31E\+05'.*scientific",
        "a,8,8,9999999999": "K is 9999999999",
        "a,8,,": "no N or K",
        "a,8,8,8,f17": "'f17'",
        "a,8,8,8,f16,TN": "layout is 'TN'",
        "a,8,8,8,f16,rc,0": "count is '0'",
        "a,8,4,096,8,f16,rc,1": "8 cells",
        "#REF!,#REF!,8,8": "M is '#REF!'",
    }
    _, found = reading('name,m,n,k,dtype,layout,count\n"two\nlines",8,8,8\n\n' + "\n".join(rows))
    with pytest.raises(InputError, match="13 of 14 rows") as caught:
        found.require_sound()
    for line, (note, cause) in enumerate(zip(caught.value.__notes__, rows.values(), strict=True), 5):
        assert note.startswith(f"f line {line}: ")
        assert re.search(cause, note)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no header"),
        ("16,1280,1024\n", "no header"),
        ("# MxKxN\n16x4096x1280\n", r"line 1 mentions MxKxN.*'shape \(MxKxN\)'"),
        ("Sizes are N x K x M\nname,shape\na,1x2x3\n", "line 1 mentions NxKxM"),
        ("shape (MxNxK)\n1x2x3\nshape (MxKxN)\n1x2x4\n", "line 3 mentions MxKxN"),
        ("m,n,k,count\n16,4,096,1024\n", "K is '096'"),
        ("m n k count\n16 4 096 1024\n", "K is '096'"),
        ("m,n,k\n", "no shapes"),
        ("m,n,k,M\n1,2,3,4", "'m' and 'M'"),
        ("m,n,k,transA\n1,2,3,T", "'transA'.*a_layout"),
        ("m;n;k\n1;2;32,000", "32 or 32000"),
        ('m,n,k,name\n1,2,3,"a\n4,5,6,b\n', "line 2: .*quotation"),
        ("m,n,k\n1,2,3".encode("utf-16"), "line 1 is not UTF-8"),
        (b"m,n,k,name\n1,2,3,caf\xe9", "line 2 is not UTF-8"),
        ('{\n"a": 1,,}', "line 2: bad JSON"),
        pytest.param("[" * 100_000, "bad JSON", id="deep"),
        pytest.param(" " * (16 * 2**20 + 1), "over 16 MiB", id="large"),
        pytest.param("".join(f"{m}x8x8\n" for m in range(1, 200_002)), "200,000 .* give a part", id="many"),
    ],
)
def test_a_file_that_cannot_be_read(content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)
