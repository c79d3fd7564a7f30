import pytest


def swept(cases, *quick):
    """Parameters, of which only those in `quick` are in the quick run."""
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]), marks=() if case in quick else pytest.mark.sweep
        )
        for case in cases
    ]
