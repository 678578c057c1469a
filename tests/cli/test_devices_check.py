"""`minidl devices --check`."""

import importlib
import inspect
import pkgutil

import pytest

from minidl.cli import devices, main
from minidl.devices import checkup, cuda, gpu
from minidl.devices.base import HostDevice, as_array
from minidl.devices.control import ControlFlow
from minidl.devices.gpu.nests.solver import Generated
from minidl.devices.reference import numpy_solvers
from minidl.devices.reference.functions import NumpyFunctions
from minidl.ops.products import Matmul
from minidl.support.errors import LibraryError, UnavailableError
from minidl.tuning.solver import Solver
from tests.devices.gpu.emulator import Emulator
from tests.tuning.fakes import Candidate, Fake


@pytest.fixture
def check(monkeypatch, capsys):
    def run(**found):
        monkeypatch.setattr(devices, "survey", lambda: found)
        return main(["devices", "--check"]), capsys.readouterr().out

    return run


@pytest.mark.thorough
def test_every_engine_passes_and_has_a_rate(device, check, monkeypatch):
    if device == "cpu":  # Each kernel takes a while to compile.
        monkeypatch.setattr(checkup, "_LAYERS", checkup._LAYERS[:1])
    status, printed = check(one=device, absent=UnavailableError("no driver"))
    assert status == 0, printed
    rows = [line for line in printed.splitlines() if "/s" in line]
    for solver in device.selector.solvers:
        assert solver.engine in ("mpi", "nccl") or any(row.startswith(solver.name) for row in rows), solver.name
    assert any(row.count("GFLOP/s") >= 3 for row in rows)


def h100_with_our_solvers():
    """Every solver whose kernels are ours. Generated kernels stand in for the libraries that some of them call."""
    pytest.importorskip("cuda.bindings.nvrtc")
    from minidl.devices.cuda import hopper
    from minidl.devices.cuda.nvrtc import nvidia_target

    found = [
        each for package in (gpu, hopper) for each in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    ]
    modules = map(importlib.import_module, [f"{cuda.__name__}.recurrent", *(each.name for each in found)])
    kinds = {kind for module in modules for _, kind in inspect.getmembers(module, inspect.isclass)}
    runner = Emulator(nvidia_target("sm_90", 132))
    solvers = [
        kind(runner, *[Generated(runner)] * (len(inspect.signature(kind).parameters) - 1))
        for kind in sorted(kinds, key=str)
        if issubclass(kind, Solver) and not (issubclass(kind, ControlFlow) or inspect.isabstract(kind))
    ]
    device = HostDevice("h100", "no hardware", "no libraries", solvers)
    device.asynchronous, device.precisions, device.compile = True, ("fp32", "tf32", "bf16"), runner.compile
    return device


def test_every_gpu_solver_of_ours_has_a_problem_on_an_h100():
    device = h100_with_our_solvers()
    bindings, failures = checkup._plan(device)
    busy = {binding.solver.name for each in bindings.values() for binding in each}
    assert not failures and "cuda HopperProducts" in busy
    assert busy == {solver.name for solver in device.selector.solvers}


class WrongProducts(NumpyFunctions):
    engine, ops = "wrong", (Matmul,)

    def bind(self, problem, context, candidate, inputs, outputs, workspace):
        right, y = super().bind(problem, context, candidate, inputs, outputs, workspace), outputs[0]

        def launch():
            right()
            as_array(y, problem.outputs[0])[...] *= 1.01

        return launch


@pytest.mark.parametrize(
    ("solver", "told"),
    [
        (Fake(Candidate("wrong in one cell")), "cudnn Fake in fp32 on ConvForward"),
        (Fake(Candidate("raises")), "no such kernel"),
        (WrongProducts(), "wrong WrongProducts in fp32 on Matmul"),
    ],
)
def test_a_faulty_engine_fails_the_check_by_name(solver, told, check, monkeypatch):
    monkeypatch.setattr(checkup, "_LAYERS", [(4, 4, 8, 3, 1, 1)])
    faulty = HostDevice("faulty", "no hardware", "no libraries", [*numpy_solvers(), solver])
    faulty.precisions = ("fp32",)
    status, printed = check(faulty=faulty)
    assert status == 1
    assert any(line.startswith("FAILED") and told in line for line in printed.splitlines())


def test_a_broken_gpu_fails_the_check(check):
    status, printed = check(cuda=LibraryError("cuDNN does not work"))
    assert status == 1 and "cuDNN does not work" in printed
