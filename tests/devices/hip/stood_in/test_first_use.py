"""The check that an AMD GPU must pass before `md.device` gives it out, on problems that suit the emulator."""

import functools

import pytest

import minidl as md
from minidl import acceptance, layers
from minidl.cli import main
from minidl.core import device as devices
from minidl.core.settings import FAMILIES
from minidl.devices import checkup, hip
from minidl.devices.hip import device as hip_device
from minidl.support import files
from minidl.support.errors import LibraryError


@pytest.fixture
def families():
    return ["conv"]


@pytest.fixture
def restart(families, stand_in, monkeypatch, tmp_path):
    """A function that makes this like a new process, on a machine with one GPU that has never been checked."""
    problems, products, special = checkup._problems, checkup._products, checkup._special_problems

    def small_problems(device, precision):
        return [
            each
            for each in problems(md.device("cpu"), precision)
            if each.operations <= 2**25 and each.op.family in families
        ]

    def small_special_problems(device, precision):
        wanted = (each for each in special(device, precision) if precision == "fp32" and each.op.family in families)
        return [each for each in wanted if each.inputs[0].size <= 2**17]

    monkeypatch.setattr(checkup, "_special_problems", small_special_problems)
    monkeypatch.setattr(checkup, "_LAYERS", [(8, 8, 6, 3, 1, 1), (8, 8, 6, 3, 1, 8)])
    monkeypatch.setattr(checkup, "_problems", small_problems)
    monkeypatch.setattr(checkup, "_products", lambda dtype, side: products(dtype, 64))
    monkeypatch.setattr(hip, "count", lambda: 1)
    monkeypatch.setattr(acceptance, "cached_kernel", lambda _, *rest: files.cached_kernel(tmp_path, *rest))

    def restart():
        monkeypatch.setattr(devices, "_opened", {name: md.device(name) for name in ("cpu", "reference")})
        monkeypatch.setattr(acceptance, "_refusals", {})

    restart()
    return restart


def first_weights():
    layer = layers.Dense(3).to_device("reference")
    layer.setup((2,))
    return layer.parameters()[0].tolist()


def test_a_gpu_is_checked_once_for_each_driver_and_the_caller_notices_nothing_else(restart, capsys, monkeypatch):
    expected = first_weights()
    md.seed(0)
    with md.settings(precision="tf32"):
        assert md.device() == "hip:0"
    assert first_weights() == expected
    assert "Checking hip:0" in capsys.readouterr().err
    restart()
    assert md.device("hip") is md.device() and not capsys.readouterr().err
    restart()
    monkeypatch.setattr(hip_device, "_driver", lambda: "a new driver")
    monkeypatch.setattr(acceptance, "examine", lambda gpu: acceptance.Report([], None, ["a new fault"]))
    with pytest.raises(LibraryError, match="a new fault"):
        md.device()


@pytest.mark.filterwarnings("ignore:.*failed its check")
def test_a_gpu_that_fails_is_refused_until_it_passes(restart, switch, capsys):
    switch("wrong_solution", 107)
    for opening in (md.device, functools.partial(md.device, "hip:0")):
        with pytest.raises(LibraryError, match=r"(?s)hip:0 failed its check.*miopen Miopen in fp32.*off by.*'cpu'"):
            opening()
    assert md.available_devices() == ["cpu", "reference"]
    assert capsys.readouterr().err.count("Checking") == 1
    switch("wrong_solution", 0)
    restart()
    assert md.device() == "hip:0"


@pytest.mark.parametrize("families", [FAMILIES], ids=["all"])
def test_the_command_reports_every_engine(restart, monkeypatch, capsys):
    monkeypatch.setattr("minidl.cli.devices.survey", lambda: {"hip:0": hip.open_device(0)})
    monkeypatch.setattr("minidl.cli.devices._default", lambda: None)
    assert main(["devices", "--check"]) == 0
    printed = capsys.readouterr().out
    assert all(name in printed for name in ("MIOpen 3.3.0", "miopen Miopen", "hip Rocblas", "Every check passed"))


def test_an_architecture_that_rocm_lacks_is_left_unused(restart, monkeypatch):
    monkeypatch.setattr("minidl.devices.hip.runtime.architecture_of", lambda index: "gfx1036")
    monkeypatch.setattr(files, "_warned", set())
    with pytest.warns(UserWarning, match="gfx1036"):
        assert md.device() == "cpu"
