"""`minidl devices --check`."""

import pytest

from minidl.cli import devices, main
from minidl.devices import checkup
from minidl.devices.base import HostDevice, as_array
from minidl.devices.reference import numpy_solvers
from minidl.devices.reference.functions import NumpyFunctions
from minidl.ops.products import Matmul
from minidl.support.errors import LibraryError, UnavailableError
from tests.tuning.fakes import Candidate, Fake


@pytest.fixture
def check(monkeypatch, capsys):
    def run(**found):
        monkeypatch.setattr(devices, "survey", lambda: found)
        return main(["devices", "--check"]), capsys.readouterr().out

    return run


def test_every_engine_passes_and_has_a_rate(device, check, monkeypatch):
    if device == "cpu":  # Each kernel takes a while to compile.
        monkeypatch.setattr(checkup, "_LAYERS", checkup._LAYERS[:1])
    status, printed = check(one=device, absent=UnavailableError("no driver"))
    assert status == 0, printed
    rows = [line for line in printed.splitlines() if "/s" in line]
    for solver in device.selector.solvers:
        assert solver.engine in ("mpi", "nccl") or any(row.startswith(solver.name) for row in rows), solver.name
    assert any(row.count("GFLOP/s") >= 3 for row in rows)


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
