"""A Hugging Face checkpoint as rows: its linear layers in their types, in a pass for each number of tokens."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

from mmatune.arithmetic import spanned
from mmatune.errors import InputError
from mmatune.isa.types import E2M1, FP8, TYPES
from mmatune.problem import MAX_EXTENT, RELU, SCALE_FORMATS, parse_input_type, parse_problem, parse_type
from mmatune.problem.routing import BALANCED
from mmatune.records import Use
from mmatune.workload.files import parse_json, read_text
from mmatune.workload.models.activations import chosen_activation, stated_activation
from mmatune.workload.models.config import Config
from mmatune.workload.models.experts import (
    expert_options,
    note_assumptions,
    one_at_a_time,
    require_only_routing,
)
from mmatune.workload.models.headers import checkpoint_files, is_weights
from mmatune.workload.models.linears import Linear, Model
from mmatune.workload.models.sharding import sharded
from mmatune.workload.models.sources import CONFIG, Checkpoint, model_of, names_a_model
from mmatune.workload.quantisation.checkpoint import integer_bits, read_quantisation, require_whole_blocks
from mmatune.workload.quantisation.layers import Assignment, assign
from mmatune.workload.quantisation.schemes import Group, Quantisation, Scheme, both_narrow
from mmatune.workload.quantisation.sources import SIDE_FILES, is_quantised
from mmatune.workload.rows import Options, Reading, Row, printable
from mmatune.workload.serving import Serving

_OF_WEIGHTS = ("weights", "group_size", "zero_points", "global_scale")


def checkpoint_or_itself(path: Path) -> Path:
    """A checkpoint is named by its folder, its config.json, the file of its quantisation, or any of its weights."""
    folder = path.parent if path.name in SIDE_FILES and path.is_file() else path
    if (folder / CONFIG).is_file():
        return folder / CONFIG
    if not (is_weights(path) or path.is_dir()):
        return path
    if not (files := checkpoint_files(path)):
        raise InputError(f"{printable(str(path))} has no {CONFIG} and no .safetensors file")
    return files[0]


def read_weights(path: Path, defaults: Options, serving: Serving, reading: Reading) -> None:
    config = path.parent / CONFIG
    file = parse_json(printable(str(config)), read_text(config)) if config.is_file() else {}
    if not isinstance(file, dict):
        raise InputError(f"{printable(str(config))} is not a model's config.json")
    read_config(path, file, defaults, serving, reading)


def read_config(
    path: Path, file: Mapping[str, Any], defaults: Options, serving: Serving, reading: Reading
) -> None:
    source = printable(str(path))
    reading.has_model = True
    try:
        if not serving.tokens and (is_weights(path) or names_a_model(file)):
            raise InputError("a checkpoint does not hold M; give --tokens, as in --tokens 1,16,4096")
        require_only_routing(defaults)
        whole = model_of(Checkpoint(path, file, cache(partial(integer_bits, path, file))), reading)
        model = sharded(whole, serving.tp or 1, serving.ep or 1, reading)
        assignment = _assignment(path, file, model, defaults, serving, reading)
        require_whole_blocks(model, assignment)
        plain: Options = {"weights": None}
        if not serving.own_type:
            has_weights = any(
                scheme and scheme.weights_alone for each in assignment.values() for scheme in each
            )
            is_scaled = assignment and not defaults.get("weights")
            plain = {
                **plain,
                **_plain(model.config, has_weights, reading),
                **({"scales": "none"} if is_scaled else {}),
            }
        for tokens, linear in product(serving.tokens, model.linears):
            (least, most), launches, grouping = _rows(model, linear, tokens, defaults, serving, reading)
            activation, stated = _activation(model, linear, defaults, reading)
            own = plain if serving.own_type else {**plain, **_own_type(linear, reading)}
            schemes = assignment.get(linear.name) or Counter({None: len(linear.layers)})
            for scheme, layers in schemes.items():
                label = f"{linear.name} ({scheme or 'unquantised'})" if len(schemes) > 1 else linear.name
                where = f"{source}, {label} with --tokens {spanned(tokens[0], tokens[-1])}"
                use = Use(linear.name, layers * launches, tokens[-1], where)
                options = {
                    **_types(scheme, own, defaults),
                    **_operands(linear, scheme),
                    **grouping,
                    **activation,
                }
                if grouping and _is_microscaled({**defaults, **options}):
                    reading.note(
                        "the experts' scales are in rows, as stored, since a group may start inside a tile"
                    )
                    options["scale_layout"] = "row"
                with reading.at(where):
                    reading.rows.append(
                        Row(use, f"{spanned(least, most)}x{linear.n}x{linear.k}", options, stated)
                    )
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def _rows(
    model: Model, linear: Linear, tokens: range, defaults: Options, serving: Serving, reading: Reading
) -> tuple[tuple[int, int], int, Options]:
    """The least and the most M, the launches in a layer, and the options of a grouped product."""
    ends = tokens[0], tokens[-1]
    if linear.part != "experts":
        return ends, 1, {}
    if serving.is_dense:
        (least, _), (most, launches) = (one_at_a_time(model, linear, each, reading) for each in ends)
        return (least, most), launches, {}
    grouping = expert_options(model, linear, tokens, defaults.get("routing", BALANCED))
    note_assumptions(model, reading)
    return (model.rows(linear, ends[0]), model.rows(linear, ends[1])), 1, grouping


def _assignment(
    path: Path,
    file: Mapping[str, Any],
    model: Model,
    defaults: Options,
    serving: Serving,
    reading: Reading,
) -> Assignment:
    """The file's, unless --weights or --dtype replaces it."""
    linears, scales = model.linears, defaults.get("scales", "none").lower()
    of_weights = {name: defaults[name] for name in _OF_WEIGHTS}
    if serving.own_type and not defaults.get("weights"):  # it may be for the type's own mx or nv scales
        of_weights["global_scale"] = False
    # Only the format is wanted, so the shape is any whose K is not taken for a group.
    asked = parse_problem(f"1x1x{MAX_EXTENT}", **of_weights)
    if not (serving.own_type or defaults.get("weights")):
        return read_quantisation(path, file, model, scales, serving, reading)
    if is_quantised(path, file):
        reading.note(
            "--weights replaces the file's quantisation"
            if defaults.get("weights")
            else "--dtype replaces the file's quantisation, and its scales too; --scales or --weights gives others"
        )
    if not asked.weights:
        dtype, implied = parse_input_type(defaults["dtype"])
        require_whole_blocks(model, _chosen(linears, dtype, implied or scales))
        return {}
    reading.note("--weights quantises every layer but a router and the head, as checkpoints usually do")
    scheme = Scheme(
        block=(1, asked.group_size or 1),
        weights=asked.weights,
        zero_points=asked.zero_points,
        global_scale=asked.global_scale,
    )
    return assign(Quantisation((Group(scheme),)), replace(model, stored={}))


def _activation(
    model: Model, linear: Linear, defaults: Options, reading: Reading
) -> tuple[Options, str | None]:
    """The options that the user's activation gives a layer, or else the file's activation.

    The user's is for an MLP's first product alone, unless it is ReLU, which any layer may end with.
    """
    name = str(defaults.get("activation") or "").strip().lower()
    if defaults.get("relu") or name in (RELU.name, "none"):
        return {}, None
    if name:
        return {"activation": chosen_activation(name, linear.is_gated) if linear.is_activated else None}, None
    try:
        return {}, stated_activation(
            model.config, model.function, linear.is_gated
        ) if linear.is_activated else None
    except InputError as error:
        reading.note(f"the MLPs' activation is not fused: {error}")
        return {}, None


def _chosen(linears: Sequence[Linear], dtype: str, scales: str) -> Assignment:
    """The scales of --dtype and --scales that a rank must hold whole.

    Not the head's: block-scaled checkpoints keep it in 16 bits, so it has no blocks until it is sharded.
    """
    if dtype not in (*FP8, E2M1.name):
        return {}
    return {
        each.name: Counter({both_narrow(scales, dtype): len(each.layers)})
        for each in linears
        if each.part != "head"
    }


def _types(scheme: Scheme | None, plain: Options, defaults: Options) -> Options:
    """The user's --out-dtype, in `defaults`, replaces the file's."""
    if scheme is None:
        return plain
    if scheme.weights:
        return {**plain, **{name: getattr(scheme, name) for name in _OF_WEIGHTS}}
    is_chosen = defaults.get("out_dtype") or defaults.get("out_scales", "none").lower() != "none"
    out = {"out_dtype": "f16"} if plain.get("dtype") == "f16" and not is_chosen else {}
    second = {"global_scale": True} if scheme.global_scale else {}
    return {"dtype": scheme.dtype, "scales": scheme.scales, **second, **out}


def _is_microscaled(options: Options) -> bool:
    dtype, implied = parse_input_type(options["dtype"])
    return bool(implied) or (dtype in (*FP8, E2M1.name) and options["scales"].lower() in SCALE_FORMATS)


def _operands(linear: Linear, scheme: Scheme | None) -> Options:
    options: dict[str, Any] = {"bias": True} if linear.bias else {}
    if linear.batch > 1:
        options["batch"] = linear.batch
    if linear.b_layout and not (scheme and scheme.weights_alone):
        options["b_layout"] = linear.b_layout
    return options


def _own_type(linear: Linear, reading: Reading) -> Options:
    if linear.dtype != "f32":
        return {}
    reading.note(f"{linear.name} has float32 weights, and is read as tf32")
    return {"dtype": "tf32"}


def _plain(config: Config, has_weights: bool, reading: Reading) -> Options:
    """The type of the layers that are not quantised, and of the activations that meet quantised weights."""
    if config.get("dtype") in (None, "", "auto"):
        return {}
    dtype = parse_type(str(config.get("dtype"))[:70])
    if TYPES[dtype].bits < 16 or not TYPES[dtype].is_float:
        raise InputError(
            f"{config.stated('dtype')}, which does not say how the activations and scales are kept; "
            "give --dtype, with --scales for fp8"
        )
    if dtype != "f32":
        return {"dtype": dtype}
    if has_weights:
        reading.note("the float32 model is read as bf16, since quantised weights meet 16-bit activations")
        return {"dtype": "bf16"}
    reading.note("the float32 model is read as tf32; give --dtype if it is served in another type")
    return {"dtype": "tf32"}
