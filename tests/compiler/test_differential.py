"""Random programs give the same values and gradients plain, compiled and on the float64 reference."""

import numpy as np

import minidl as md
from tests.compiler import random_programs

PROGRAMS = 4  # `pytest --examples N` runs N.


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("--examples") or PROGRAMS))


def test_plain_compiled_and_reference_agree(seed, device):
    exact = random_programs.run(seed, "reference", "float64", lambda function: function)
    for label, mode in [("plain", lambda function: function), ("compiled", md.compile)]:
        found = random_programs.run(seed, device, "float32", mode)
        assert list(found) == list(exact)
        for name, values in exact.items():
            # Terms may cancel and leave only their rounding, as they do in the gradient of a bias before a norm.
            allowed = 2e-4 * np.abs(values).max() + 1e-6
            np.testing.assert_allclose(found[name], values, 0, allowed, equal_nan=False, err_msg=f"{label}: {name}")
