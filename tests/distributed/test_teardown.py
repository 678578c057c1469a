"""Ending a job on GPUs, with stand-ins for NCCL and the GPU."""

import sys
import types
from unittest import mock

import pytest

from minidl.distributed import solvers
from minidl.distributed.all_reduce import AllReduce


def test_at_exit_the_graphs_go_before_the_communicator_that_would_wait_for_them(monkeypatch):
    pathfinder = pytest.importorskip("cuda.pathfinder")
    calls, at_exit = mock.Mock(), []
    nccl = types.SimpleNamespace(get_unique_id=lambda: bytes(128), NcclCommunicator=lambda *_: calls.communicator)
    monkeypatch.setitem(sys.modules, "cupy.cuda.nccl", nccl)
    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", lambda name: None)
    monkeypatch.setattr(solvers, "atexit", types.SimpleNamespace(register=at_exit.append))
    graphs = []
    solvers.Nccl(AllReduce, types.SimpleNamespace(runtime=calls.gpu, recorder=types.SimpleNamespace(graphs=graphs)))
    graphs += [calls.first, calls.second]
    (handler,) = at_exit
    handler()
    order = [name for name, _, _ in calls.mock_calls if name != "gpu.activate"]
    assert order == ["gpu.synchronize", "first.destroy", "second.destroy", "communicator.destroy"]
