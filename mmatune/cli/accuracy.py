"""accuracy: error against promote_k, with no kernel made."""

from mmatune.cli import options as o
from mmatune.cli.problems import USUAL, ProblemOptions, takes_problem


@takes_problem()
def accuracy(
    shape: o.Shape,
    given: ProblemOptions = USUAL,
    gpu: o.GpuName = None,
    settings: o.Settings = None,
    inputs: o.Inputs = None,
    as_json: o.AsJson = False,
) -> None:
    """Show the error at each promote_k, for each family that takes the types.

    K is not split, unless split_k is set.

    Example: mmatune accuracy 128x4096x16384 --dtype e4m3 --set split_k=4
    """
    from mmatune.analysis.error_table import error_table
    from mmatune.config import parse_pins
    from mmatune.problem.parsing import problem_from
    from mmatune.report.error_table import print_error_table
    from mmatune.runtime.machine import find_machine

    problem, pins = problem_from(shape, given), parse_pins(settings or ())
    errors = error_table(problem, find_machine(gpu, predict=True).gpu, pins, inputs)
    o.show(errors, print_error_table, as_json)
