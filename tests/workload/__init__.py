import json
from dataclasses import asdict
from pathlib import Path

from mmatune.cli.problems import ProblemOptions
from mmatune.workload.reading import read_workload
from mmatune.workload.serving import Serving


def reading(content, tokens=(), tp=None, own_type=False, ep=None, **defaults):
    """Of text, bytes or a JSON value, saved in the current folder as `f`."""
    if not isinstance(content, str | bytes):
        content = json.dumps(content, indent=1)
    Path("f").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_workload(
        [Path("f")],
        (),
        asdict(ProblemOptions(**defaults)),
        Serving([m if isinstance(m, range) else range(m, m + 1) for m in tokens], tp, own_type, ep),
    )


def read(*arguments, **options):
    workload, found = reading(*arguments, **options)
    found.require_sound()
    return workload


def problems(*arguments, **options):
    return [str(shape.problem) for shape in read(*arguments, **options).shapes]
