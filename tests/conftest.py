"""Fixtures for every test: the devices, the two modes, a private cache and fixed random numbers."""

import gc
import itertools
import os
import tempfile

import hypothesis
import pytest

import minidl as md
from minidl.tuning import database

pytest.register_assert_rewrite("tests.support", "tests.ops.check")

_NUMBERS = itertools.count()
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
    gc.set_threshold(20_000)  # Importing and tracing make many objects that last, and few circles.
    folder = tempfile.TemporaryDirectory(prefix="minidl-tests-")
    config.add_cleanup(folder.cleanup)
    os.environ.setdefault("MINIDL_CACHE_DIR", folder.name)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process that a test starts compiles minidl anew
    hypothesis.configuration.set_hypothesis_home_dir(os.path.join(folder.name, "hypothesis"))
    if examples := config.getoption("--examples"):
        hypothesis.settings.register_profile("thorough", max_examples=examples, **_SEEDED)
    hypothesis.settings.load_profile("thorough" if examples else "sample")


def _is_slow(item):
    return any(item.get_closest_marker(tier) for tier in ("thorough", "exhaustive"))


def pytest_collection_modifyitems(config, items):
    """Plain `pytest` leaves out the slower tiers. Naming a path or a marker, or giving `--examples`, does not."""
    named = config.args_source is pytest.Config.ArgsSource.ARGS
    if not (named or config.getoption("-m") or config.getoption("-k") or config.getoption("--examples")):
        config.hook.pytest_deselected(items=[item for item in items if _is_slow(item)])
        items[:] = [item for item in items if not _is_slow(item)]
    gc.freeze()  # Otherwise every full collection walks through all that has been imported.
    gc.set_threshold(50_000)  # Compiling makes many small objects, and few cycles.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            md.device("cuda")
        except md.MinidlError as error:
            pytest.skip(f"needs a GPU: {error}")


@pytest.fixture(autouse=True)
def _seeded():
    md.seed(0)


@pytest.fixture(autouse=True)
def tuning_database(request, monkeypatch, tmp_path_factory):
    """The user's database, made private to each test, so that no test's choices depend on another's timings."""
    private = database.Database(tmp_path_factory.getbasetemp() / f"tuning-{next(_NUMBERS)}.sqlite")
    if "cache_folder" not in request.fixturenames:
        monkeypatch.setattr(database, "users_database", lambda: private)
    monkeypatch.delenv("MINIDL_TUNING_DB", raising=False)
    return private


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """An empty folder for every cache, of this process and of those that it starts."""
    monkeypatch.setenv("MINIDL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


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
