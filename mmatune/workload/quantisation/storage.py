"""A layer's scheme beside the types in which its weights are stored, which have the last word."""

from mmatune.errors import InputError
from mmatune.workload.models.linears import Linear, Model
from mmatune.workload.models.matrices import FLOATS
from mmatune.workload.quantisation.schemes import Quantisation, Scheme
from mmatune.workload.rows import printable

# By safetensors' name for a type, the formats that are kept in it.
_HELD = {
    "F8_E4M3": ("e4m3",),
    "F8_E5M2": ("e5m2",),
    "I32": ("int4", "s8"),
    "U32": ("int4", "s8"),
    "I8": ("s8", "mxfp4", "e2m1"),
    "U8": ("mxfp4", "nvfp4", "e2m1"),
    "F4": ("mxfp4", "nvfp4", "e2m1"),
}


def as_stored(
    listed: Scheme | None, quantisation: Quantisation, model: Model, linear: Linear, layer: int
) -> Scheme | None:
    """A server widens what it never runs quantised."""
    if not (types := model.stored.get((linear.name, layer))) or linear.is_never_quantised:
        return listed
    if types <= FLOATS.keys():
        return None
    schemes = [listed] if listed else [group.scheme for group in quantisation.groups]
    fitting = {
        each: None
        for each in schemes
        if each.refusal or all((each.weights or each.dtype) in _HELD.get(stored, ()) for stored in types)
    }
    if len(fitting) != 1:
        module = model.spellings[0].name(linear.projections[0].role, layer, 0)
        said = f"the config has it {listed}" if listed else "no config says how"
        raise InputError(
            printable(
                f"{linear.name}, as in {module}, is stored as {' and '.join(sorted(types))[:70]}, and {said}"
            )
        )
    return next(iter(fitting))
