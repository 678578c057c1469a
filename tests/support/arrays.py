"""Making and comparing arrays."""

import ml_dtypes
import numpy as np

import minidl as md
from minidl.ir.dtypes import FLOATS, HALVES

MOST_ERROR = 2**-7  # of a result as a whole, in any type: two roundings to bfloat16 at their worst


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def flat(values, dtype="float32"):
    """A list as one image of one row."""
    return np.array(values, dtype).reshape(1, 1, 1, -1)


def host(x):
    return x.numpy() if isinstance(x, md.Tensor) else np.asarray(x)


def _largest(values):
    return np.abs(values[np.isfinite(values)]).max(initial=0)


def without_noise(exact, noise=1e-13):
    """Zeros for a result that is nothing but rounding: by default float64's, of operands of about 1 that cancel."""
    return np.zeros_like(exact) if exact.dtype in FLOATS and (np.abs(exact) < noise).all() else exact


def assert_close(got, expected, tolerance=1e-5, label=""):
    """Equal shapes, and values within a tolerance that is relative to their own size and to the largest, up to 1.

    Only where all should be zero, which has no size to be relative to, is the tolerance absolute.
    """
    got, expected = (host(x).astype(np.float64) for x in (got, expected))
    assert got.shape == expected.shape, label
    scale = min(_largest(expected), 1) or 1
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance * scale, equal_nan=False, err_msg=label)


def assert_close_to_scale(got, expected, tolerance):
    """As `assert_close`, but relative to the largest value however large, as suits long sums whose terms cancel."""
    got, expected = (host(x).astype(np.float64) for x in (got, expected))
    assert_close(got / _largest(expected), expected / _largest(expected), tolerance)


def assert_same_state(got, expected, tolerance=1e-5):
    got, expected = (x if isinstance(x, dict) else x.state_dict() for x in (got, expected))
    assert list(got) == list(expected)
    for name in expected:
        # A bias before a batch norm has a gradient of 0, and so holds only float32's rounding.
        assert_close(got[name], without_noise(host(expected[name]), tolerance / 1000), tolerance, name)


def _assert_within(got, exact, allowed, label):
    """Assert as `assert_allclose` does with only an `atol`. That takes far longer, above all to describe a failure."""
    with np.errstate(invalid="ignore", over="ignore"):
        wrong = np.argwhere(~((got == exact) | (np.abs(got - exact) <= allowed)))
    if len(wrong):
        first = tuple(wrong[0].tolist())
        raise AssertionError(
            f"Not equal within {allowed:.3g} in {len(wrong)} of {got.size} places. At {first}, {got[first]} should be "
            f"{exact[first]}. {label}"
        )


def assert_within_rounding(got, exact, terms=1, label="", size_of_terms=0):
    """`got` is the float64 result, but for the rounding of its own dtype, relative to the largest right value.

    16-bit floats are computed as float32 and rounded at most four times, by half a unit each. Wider ones round at
    every step and get 64 units, which is still 60 times finer than one TF32 rounding. A sum of `terms` values of about
    1 keeps their rounding errors even if they cancel, and that is allowed for up to `MOST_ERROR` of the right answer.
    Where the terms are known, `size_of_terms` allows for float32's rounding of them, however far they cancel.
    """
    assert got.shape == exact.shape, label
    if got.dtype not in FLOATS:
        assert got.dtype == exact.dtype, label
        assert got.tobytes() == exact.tobytes(), f"{label}: {got} is not {exact}"  # a poisoned bool also equals True
        return
    rounding = (2 if got.dtype in HALVES else 64) * float(ml_dtypes.finfo(got.dtype).eps)
    got, scale, of_terms = got.astype(np.float64), _largest(exact), rounding * np.sqrt(terms)
    allowed = max(rounding * scale, min(of_terms, MOST_ERROR * scale) if terms > 1 else 0) if scale else of_terms
    slack = 64 * float(np.finfo(np.float32).eps) * size_of_terms
    _assert_within(got, exact, max(allowed, slack), label)
    # Two units of bfloat16 are 1.6%. One value may be that far out, but roundings do not all lean one way.
    if MOST_ERROR * scale > slack:
        got, exact = (values[np.isfinite(exact)] / scale for values in (got, exact))
        lean = np.vdot(got - exact, exact) / np.vdot(exact, exact)
        assert abs(lean) <= MOST_ERROR, f"{label}: the values are off by {lean:.2%} on the whole"
