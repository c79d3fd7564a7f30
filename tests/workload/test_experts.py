"""A model's experts are one grouped product for each layer, on the rank that --tp and --ep describe."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest

from mmatune.errors import InputError
from mmatune.options import ProblemOptions
from mmatune.problem import parse_problem
from mmatune.workload.reading import read_workload
from mmatune.workload.serving import Serving
from tests.cli import mmatune
from tests.workload import read
from tests.workload.checkpoints import LLAMA, MOE, save

MIXTURE = MOE | {"num_experts": 16, "num_experts_per_tok": 4}


def experts(tokens=16, model=MIXTURE, **options):
    named = {shape.name: shape.problem for shape in read(model, [tokens], **options).shapes}
    return named["expert_gate_up"], named["expert_down"]


def test_the_first_product_gathers_the_tokens_and_the_second_weights_its_rows():
    up, down = experts(9)
    assert str(up) == "36x512x512 bf16 -> bf16 (16 groups, gather 4, SwiGLU)"
    assert str(down) == "36x512x256 bf16 -> bf16 (16 groups, routing weights)"
    assert up.tensor("a").logical_shape[-2:] == (9, 512)
    assert [each.busy_groups for each in experts(1)] == [4, 4]


def test_llama_4_weights_the_input_so_each_routed_row_is_its_own():
    model = LLAMA | {"model_type": "llama4_text", "num_local_experts": 4, "num_experts_per_tok": 2}
    assert [(p.m, p.gather, p.routing_weights) for p in experts(model=model)] == [
        (32, 1, False),
        (32, None, False),
    ]


@pytest.mark.parametrize(
    ("tp", "ep", "shape", "groups", "rows"),
    [
        (4, 1, "64x512x64", 16, 64),
        (4, 2, "64x512x128", 8, 32),
        (4, 4, "64x512x256", 4, 16),
        (2, 8, "256x512x256", 2, 32),
        (1, 16, "1024x512x256", 1, 64),
    ],
)
def test_a_rank_has_room_for_every_row_and_is_costed_by_its_own(tp, ep, shape, groups, rows):
    up, down = experts(tp=tp, ep=ep)
    assert (down.shape, down.groups, down.rows, up.rows, up.n) == (shape, groups, rows, rows, 2 * down.k)


def test_the_other_layers_do_not_change_with_ep_or_the_routing():
    def others(**options):
        return [s.problem for s in read(MIXTURE, [16], 2, **options).shapes if not s.problem.groups]

    assert others(ep=8, routing="skewed") == others() != []


def test_the_busiest_rank_is_the_one_that_is_tuned():
    assert experts(routing="Skewed")[0].routing == "skewed"
    assert experts(1, tp=8, ep=8)[1].rows == 1
    assert experts(tp=4, ep=4, routing="skewed")[1].counts == experts(routing="skewed")[1].counts[:4]
    shares = " ".join(["1"] * 8 + ["0", "4", "12", "4"] + ["1"] * 4)
    assert experts(tp=4, ep=4, routing=shares)[1].counts == (0, 8, 24, 8)


def test_a_range_of_tokens():
    assert experts(range(1, 8193))[0].shape == "4..32768x512x512"
    with pytest.raises(InputError, match=r"--tokens 1\.\.8192 .* 262144.*end it by 4096"):
        experts(range(1, 8193), ep=8)
    up, _ = experts(range(1, 4097), ep=8)
    assert (up.m, up.routing) == (131072, "balanced/8")
    assert [up.at(m).rows for m in (32, 320, 131072)] == [4, 40, 16384]


def test_a_rank_s_routing_as_an_option():
    assert parse_problem("96x8x8", groups=2, routing="3,0,66,17/2").counts == (66, 17)
    assert parse_problem("96x8x8", groups=2, routing="balanced/1") == parse_problem("96x8x8", groups=2)
    for routing in "balanced/0", "skewed/", "balanced/2000", "3,4/2", "balanced/2/2":
        with pytest.raises(InputError, match="routing"):
            parse_problem("96x8x8", groups=2, routing=routing)


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (MIXTURE, {"ep": 3}, "--ep 3 does not divide the number of experts, 16"),
        (MIXTURE | {"num_experts": 12}, {"ep": 3, "tp": 2}, "--tp 2 and --ep 3 must divide"),
        (MIXTURE | {"moe_intermediate_size": 255}, {"ep": 2, "tp": 4}, "--tp 4 over --ep 2 .*255"),
        (MIXTURE | {"num_experts": 2**30}, {"ep": 2**29}, "limit is 2048"),
        (LLAMA, {"ep": 2}, "--ep 2 .*has none"),
        ("1x2x3", {"ep": 2}, "--ep are for a model"),
        (LLAMA, {"routing": "skewed"}, "--routing is for grouped"),
        (MIXTURE, {"routing": "1,2,3"}, "3 counts, and there are 16"),
        (MIXTURE, {"routing": "even"}, "unknown routing 'even'"),
        (MIXTURE, {"groups": 0}, "--groups is not for a config.json"),
        (MIXTURE, {"gather": 4}, "--gather is not for"),
        (LLAMA, {"routing_weights": True}, "--routing-weights is not for"),
    ],
)
def test_refusals(model, options, cause):
    with pytest.raises(InputError, match=cause):
        read(model, [16] if isinstance(model, dict) else [], **options)


@pytest.mark.sweep
def test_the_command_takes_ep_and_says_what_it_assumed():
    save(model=MIXTURE)
    done = mmatune("shapes", "model", "--tokens", 16, "--tp", 2, "--ep", 4, "--gpu", "h100", "--json")
    listed = json.loads(done.stdout)
    assert [s["problem"]["groups"] for s in listed["shapes"] if "groups" in s["problem"]] == [4, 4]
    assert "2 data-parallel replicas" in listed["notes"][0] and "busiest rank" in listed["notes"][1]


def test_for_another_compiler_each_expert_is_a_dense_product_at_the_mean_m():
    Path("config.json").write_text(json.dumps(MIXTURE))
    found, _ = read_workload(
        [Path("config.json")],
        (),
        asdict(ProblemOptions()),
        Serving([range(9, 10)], ep=2, tp=2, is_dense=True),
    )
    (down,) = (shape for shape in found.shapes if "expert_down" in shape.name)
    assert (down.problem, down.count(9)) == (parse_problem("3x512x256"), 8 * MIXTURE["num_hidden_layers"])
