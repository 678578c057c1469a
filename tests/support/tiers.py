"""Leaving most of a test's cases to a slower tier, while a sample of them stays in a quicker one."""

import pytest


def _marked(mark, values, sample):
    assert all(each in values for each in sample), "the sample names a case that is gone"
    return [
        pytest.param(value, id=getattr(value, "name", None), marks=[] if value in sample else [mark])
        for value in values
    ]


def thorough_but(sample, values):
    """Return a parameter for each value. Plain `pytest` runs only those in the sample."""
    return _marked(pytest.mark.thorough, values, sample)


def exhaustive_but(sample, values):
    """Return a parameter for each value. .ci/run runs only those in the sample."""
    return _marked(pytest.mark.exhaustive, values, sample)
