import pytest


def first_is_quick(cases):
    """Cases for `parametrize`, of which all but the first are left to the sweeps."""
    first, *rest = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*first), *(pytest.param(*case, marks=pytest.mark.sweep) for case in rest)]
