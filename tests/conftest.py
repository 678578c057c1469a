"""Fixtures for every test: the devices, the two modes, a private cache and fixed random numbers."""

import os
import tempfile

import hypothesis
import pytest

import minidl as md

pytest.register_assert_rewrite("tests.support", "tests.ops.check")

_SEEDED = {
    "derandomize": True,
    "database": None,
    "deadline": None,
    "suppress_health_check": list(hypothesis.HealthCheck),
}
hypothesis.settings.register_profile("sample", max_examples=16, **_SEEDED)


def pytest_addoption(parser):
    parser.addoption("--examples", type=int, help="draw this many examples for each property, on the GPU too")


def pytest_configure(config):
    folder = tempfile.TemporaryDirectory(prefix="minidl-tests-")
    config.add_cleanup(folder.cleanup)
    os.environ.setdefault("MINIDL_CACHE_DIR", folder.name)
    hypothesis.configuration.set_hypothesis_home_dir(os.path.join(folder.name, "hypothesis"))
    if examples := config.getoption("--examples"):
        hypothesis.settings.register_profile("thorough", max_examples=examples, **_SEEDED)
    hypothesis.settings.load_profile("thorough" if examples else "sample")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            md.device("cuda")
        except md.MinidlError as error:
            pytest.skip(f"needs a GPU: {error}")


@pytest.fixture(autouse=True)
def _seeded():
    md.seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return md.device(request.param)


@pytest.fixture(params=["reference", pytest.param("cuda", marks=pytest.mark.gpu)])
def other_device(request):
    """Somewhere to move to from the CPU."""
    return md.device(request.param)


@pytest.fixture(params=["eager", "compiled"])
def mode(request):
    """A decorator: `md.compile`, or one that leaves the function as it is."""
    return md.compile if request.param == "compiled" else lambda function: function
