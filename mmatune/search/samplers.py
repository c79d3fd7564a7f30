"""The samplers that a search can be given: by name, or as any of Optuna's."""

import hashlib
import pickle
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from weakref import WeakKeyDictionary

from optuna import samplers
from optuna.samplers import BaseSampler

from mmatune.config import Config
from mmatune.errors import InputError, ToolError
from mmatune.options import parse_sampler
from mmatune.search.guesses import Cost
from mmatune.search.model_sampler import ModelSampler
from mmatune.search.quiet import experimentally
from mmatune.search.space import Space

Sampler = str | BaseSampler

_EXHAUSTIVE = (samplers.BruteForceSampler, samplers.GridSampler)
# Optuna imports these only after a sampler's first, random trials.
_NEEDS = {samplers.CmaEsSampler: "cmaes", samplers.GPSampler: "torch"}
_NAMES: WeakKeyDictionary[BaseSampler, str] = WeakKeyDictionary()


def check_sampler(sampler: Sampler) -> Sampler:
    """Raise now what would otherwise end a search halfway."""
    if isinstance(sampler, str):
        return parse_sampler(sampler)
    name = type(sampler).__name__
    if isinstance(sampler, _EXHAUSTIVE):
        raise InputError(
            f"{name} cannot drive a search, since most of its grid would be illegal; "
            "with pins and enough trials, any other sampler tries every legal config"
        )
    for kind, package in _NEEDS.items():
        if isinstance(sampler, kind) and not find_spec(package):
            raise ToolError(f"{name} needs {package}; run `pip install {package}`")
    return sampler


def name_of(sampler: Sampler) -> str:
    """What a search is stored under. An object's has a digest of its state when it was first given.

    So it, or an equal one, resumes its own search and no other's. One that cannot be pickled has no equal.
    """
    if isinstance(sampler, str):
        return sampler
    try:
        digest = hashlib.sha256(pickle.dumps(sampler, protocol=5)).hexdigest()
    except Exception:  # whatever its own `__reduce__` raises
        digest = uuid.uuid4().hex
    name = f"{type(sampler).__name__}:{digest[:8]}"
    with suppress(TypeError):  # it has no hash
        name = _NAMES.setdefault(sampler, name)
    return name


def make_sampler(
    sampler: Sampler, space: Space, cost: Cost, guesses: Callable[[], Sequence[Config]], seed: int
) -> BaseSampler:
    """Only `model` asks for `cost` or `guesses`."""
    if isinstance(sampler, BaseSampler):
        return sampler
    if sampler == "model":
        return ModelSampler(space, cost, guesses(), seed)
    seed = int.from_bytes(hashlib.sha256(str(seed).encode()).digest()[:4])  # Optuna takes 32 bits
    if sampler == "random":
        return samplers.RandomSampler(seed)
    with experimentally():
        # A group is the knobs that some families have and others lack. The liar keeps pending trials apart.
        return samplers.TPESampler(seed=seed, multivariate=True, group=True, constant_liar=True)
