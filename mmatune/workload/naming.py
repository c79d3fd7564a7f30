"""What checkpoints call the modules that our linear layers are made of."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

Paths = Mapping[str, str]  # from a projection's role to its path in a layer, with # for an expert's number


def _mlp(
    role: str, parent: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj"
) -> Paths:
    return {
        f"{role}gate": f"{parent}.{gate}",
        f"{role}up": f"{parent}.{up}",
        f"{role}down": f"{parent}.{down}",
    }


def _attention(qkv: str, output: str) -> Paths:
    return {**dict.fromkeys("qkv", qkv), "o": output}


def _paths(mlp: str = "mlp", router: str = "gate", shared: str = "shared_experts") -> Paths:
    return {
        **{role: f"self_attn.{role}_proj" for role in ("q", "k", "v", "o", "q_a", "q_b", "kv_b")},
        "kv_a": "self_attn.kv_a_proj_with_mqa",
        "router": f"{mlp}.{router}",
        **_mlp("", mlp),
        **_mlp("expert_", f"{mlp}.experts.#"),
        **_mlp("shared_", f"{mlp}.{shared}"),
    }


_FUSED = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), "fused_qkv_a_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
}
_MULTIMODAL = (
    ("language_model.model.layers", "language_model.lm_head"),
    ("model.language_model.layers", "lm_head"),
)


def _fused(paths: Paths) -> Paths:
    """As vLLM has them, and as Transformers stacks experts."""
    split = {role: path.replace(".#", "").rpartition(".") for role, path in paths.items()}
    return {role: f"{parent}.{_FUSED.get(leaf, leaf)}" for role, (parent, _, leaf) in split.items()}


@dataclass(frozen=True)
class Spelling:
    """One name for each module of a model."""

    layers: str
    head: str
    paths: Paths

    def name(self, role: str, layer: int, expert: int) -> str:
        if role == "head":
            return self.head
        return f"{self.layers}.{layer}.{self.paths[role].replace('#', str(expert))}"


@dataclass(frozen=True)
class Naming:
    """`roots` are the names of the list of layers and of the head. In both fields, the usual one is first."""

    paths: tuple[Paths, ...] = (_paths(),)
    roots: tuple[tuple[str, str], ...] = (("model.layers", "lm_head"),)

    def spellings(self, is_multimodal: bool) -> Iterator[Spelling]:
        for paths in (*self.paths, _fused(self.paths[-1])):
            for layers, head in (*_MULTIMODAL, *self.roots) if is_multimodal else self.roots:
                yield Spelling(layers, head, paths)


def _changed(*changes: Paths) -> tuple[Paths]:
    return ({role: path for paths in (_paths(), *changes) for role, path in paths.items()},)


_GATE_UP = _mlp("", "mlp", "gate_up_proj", "gate_up_proj")
_C_FC = _mlp("", "mlp", up="c_fc", down="c_proj")
_W123 = _mlp("expert_", "block_sparse_moe.experts.#", "w1", "w3", "w2")

LLAMA = Naming()
QWEN = Naming((_paths(shared="shared_expert"),))
GPT_OSS = Naming((_paths(router="router"),))
LLAMA4 = Naming((_paths("feed_forward", "router", "shared_expert"),))
MIXTRAL = Naming((*_changed({"router": "block_sparse_moe.gate"}, _W123), _paths()))
GLM4 = Naming(_changed(_GATE_UP))
PHI3 = Naming(_changed(_GATE_UP, _attention("self_attn.qkv_proj", "self_attn.o_proj")))
STARCODER2 = Naming(_changed(_C_FC))
GPT2 = Naming(
    _changed(_C_FC, _attention("attn.c_attn", "attn.c_proj")),
    (("transformer.h", "lm_head"), ("h", "lm_head")),
)
GPT_NEOX = Naming(
    _changed(
        _attention("attention.query_key_value", "attention.dense"),
        _mlp("", "mlp", up="dense_h_to_4h", down="dense_4h_to_h"),
    ),
    (("gpt_neox.layers", "embed_out"), ("gpt_neox.layers", "lm_head")),
)
BERT = Naming(
    _changed(
        {"q": "attention.self.query", "k": "attention.self.key", "v": "attention.self.value"},
        {"o": "attention.output.dense", "up": "intermediate.dense", "down": "output.dense"},
    ),
    tuple((f"{model}encoder.layer", "lm_head") for model in ("bert.", "roberta.", "")),
)
