"""Keeping CI short: it runs a sample of the cases that are many and slow."""

import pytest


def sampled(cases, *in_ci):
    """The cases for `parametrize`, with all but `in_ci` marked `extended`."""
    assert all(case in cases for case in in_ci), "CI's sample names a case that is gone"
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=() if case in in_ci else pytest.mark.extended,
        )
        for case in cases
    ]


def every_fourth(cases):
    return sampled(cases, *list(cases)[::4])
