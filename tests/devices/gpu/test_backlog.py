"""A GPU's launches wait for their kernels while the host goes on. The GPU here is the host, behind a Runtime."""

import ctypes
import threading
import uuid
import weakref
from concurrent.futures import Future

import numpy as np
import pytest

import minidl as md
from minidl.devices.base import host_buffer
from minidl.devices.cpu.memory import Recycler
from minidl.devices.gpu.backlog import Backlog
from minidl.devices.gpu.device import GpuDevice
from minidl.devices.gpu.nests.solver import Generated
from minidl.support.errors import DeviceError
from tests.devices.gpu import emulator

needs_compiler = pytest.mark.skipif(emulator.COMPILER is None, reason="needs g++")


class HostRuntime:
    """Its compiler finishes nothing until `go` is set."""

    name, memory_bytes, stream, target = "host", 2**30, None, emulator.TARGET

    def __init__(self):
        self.compiler, self.version, self.go = self, uuid.uuid4().hex, threading.Event()
        self.allocate, self.launcher = Recycler(host_buffer).allocate, emulator.Emulator().launcher

    def compile(self, source):
        assert self.go.wait(20)
        return source.encode()

    def load_module(self, binary):
        return binary.decode()

    def upload(self, address, host, stream):
        ctypes.memmove(address, host.ctypes.data, host.nbytes)

    def download(self, host, address):
        ctypes.memmove(host.ctypes.data, address, host.nbytes)

    def import_array(self, foreign, alignment):
        return md.device("cpu").adopt(foreign)

    copy = staticmethod(ctypes.memmove)
    activate = synchronize = new_stream = new_event = unload_module = staticmethod(lambda *_, **__: None)


@pytest.fixture
def gpu():
    device = GpuDevice("slow", HostRuntime(), "g++", lambda kernels: [Generated(kernels)])
    yield device
    device.runtime.go.set()


@needs_compiler
def test_the_host_runs_ahead_of_the_compiler_and_reuses_memory_in_order(gpu):
    values = np.arange(64, dtype=np.float32)
    total, addresses = md.Variable(values, device=gpu), set()
    for turn in range(5):
        term = md.tensor(values + turn, gpu)
        addresses.add(term._storage.address)
        total.assign(total + term)
    assert len(addresses) < 5 and not gpu.runtime.go.is_set()
    gpu.runtime.go.set()
    np.testing.assert_array_equal(total.numpy(), 6 * values + 10)


@needs_compiler
def test_another_librarys_memory_is_held_until_it_has_been_read(gpu):
    array = np.arange(64, dtype=np.float32)
    alive, (buffer, spec) = weakref.ref(array), gpu.adopt(array)
    x = md.Tensor(spec, gpu, buffer)
    y = x + x
    del array, buffer, x
    assert alive() is not None
    gpu.runtime.go.set()
    assert y.numpy().tolist() == list(range(0, 128, 2)) and alive() is None


def test_work_that_fails_is_reported_once_and_the_rest_goes_on():
    backlog, compiling, done = Backlog(lambda: None), Future(), []

    def failing():
        raise DeviceError("it could not be compiled.")

    backlog.add(failing, [compiling])
    backlog.add(lambda: done.append(1))
    assert not done
    compiling.set_result(b"")
    with pytest.raises(DeviceError, match="earlier op"), backlog:
        pass
    with backlog:
        assert done == [1]
