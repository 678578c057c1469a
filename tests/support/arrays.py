"""Making and comparing arrays."""

import ml_dtypes
import numpy as np

import minidl as md
from minidl.core.spec import FLOATS, HALVES


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def flat(values, dtype="float32"):
    """A list as one image of one row."""
    return np.array(values, dtype).reshape(1, 1, 1, -1)


def host(x):
    return x.numpy() if isinstance(x, md.Tensor) else np.asarray(x)


def assert_close(got, expected, tolerance=1e-5):
    """Equal shapes, and values within a tolerance that is relative above 1 and absolute below."""
    got, expected = (host(x).astype(np.float64) for x in (got, expected))
    assert got.shape == expected.shape
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_same_state(got, expected, tolerance=1e-5):
    got, expected = (x if isinstance(x, dict) else x.state_dict() for x in (got, expected))
    assert list(got) == list(expected)
    for name in expected:
        np.testing.assert_allclose(got[name], expected[name], tolerance, tolerance, equal_nan=False, err_msg=name)


def assert_within_rounding(got, exact, terms=1, label=""):
    """`got` is the float64 result, but for the rounding of its own dtype in a sum of `terms` values of about 1.

    16-bit floats are computed as float32 and rounded at most four times, by half a unit each. Wider ones round at
    every step and get 64 units, which is still 60 times finer than one TF32 rounding.
    """
    assert got.shape == exact.shape, label
    if got.dtype not in FLOATS:
        assert got.dtype == exact.dtype, label
        assert got.tobytes() == exact.tobytes(), f"{label}: {got} is not {exact}"  # a poisoned bool also equals True
        return
    units = 2 if got.dtype in HALVES else 64
    scale = max(np.abs(exact[np.isfinite(exact)]).max(initial=1), np.sqrt(terms))
    allowed = units * float(ml_dtypes.finfo(got.dtype).eps) * scale
    np.testing.assert_allclose(got.astype(np.float64), exact, rtol=0, atol=allowed, equal_nan=False, err_msg=label)
