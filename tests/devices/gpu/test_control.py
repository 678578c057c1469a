"""Loops and branches on a GPU that is the host, behind a Runtime whose graphs are lists of launches."""

import ctypes
import functools
import time

import numpy as np
import pytest

import minidl as md
from minidl.core.relocation import Relocatable
from minidl.devices.gpu import control
from minidl.devices.gpu.control import CapturedControlFlow
from minidl.devices.gpu.device import GpuDevice
from minidl.devices.gpu.nests.solver import Generated
from minidl.devices.gpu.runtime import Conditions
from tests.devices.gpu.test_backlog import HostRuntime, needs_compiler

pytestmark = [pytest.mark.thorough, needs_compiler]


class CapturingRuntime(HostRuntime, Conditions):
    """Its compiler is slow enough for a launch to be put off. A condition is the address of a bool."""

    setter = "inline void set_condition(u64 condition, bool value) { *(bool*)condition = value; }"

    def __init__(self):
        super().__init__()
        self.captures, self.flags, emulated = [], [], self.launcher

        def launcher(*arguments):
            launch = emulated(*arguments)
            return Relocatable(functools.partial(self.run, launch.start), launch.argument)

        self.launcher, self.copy = launcher, functools.partial(self.run, ctypes.memmove)

    def compile(self, source):
        time.sleep(0.1)
        return source.encode()

    def run(self, work, *arguments):
        self.captures[-1].append(functools.partial(work, *arguments)) if self.captures else work(*arguments)

    def download(self, host, address):
        assert not self.captures
        super().download(host, address)

    def capture_graph(self, record):
        self.captures.append([])
        record()
        return self.captures.pop()

    def launch_graph(self, graph):
        for work in graph:
            work()

    captured_last = capture_after = destroy_graph = staticmethod(lambda *_: [])

    def is_capturing(self):
        return bool(self.captures)

    def new(self):
        self.flags.append(ctypes.c_bool())
        return ctypes.addressof(self.flags[-1])

    def capture(self, condition, record, repeats):
        graph = self.capture_graph(record)

        def conditional():
            while ctypes.c_bool.from_address(condition):
                self.launch_graph(graph)
                if not repeats:
                    break

        self.run(conditional)


@pytest.mark.parametrize(("has_conditions", "compiled"), [(False, True), (True, True), (True, False)])
def test_rows_of_any_size_go_through_a_loop_with_a_branch(has_conditions, compiled):
    device = GpuDevice("captured", CapturingRuntime(), "g++", lambda kernels: [Generated(kernels)])
    if has_conditions:
        device.control = CapturedControlFlow(device, device.kernels, device.runtime)
    rows = np.arange(5 * 1028, dtype=np.int32).reshape(5, -1), np.arange(15, dtype=np.int32).reshape(5, 3)

    def step(total, row):
        return md.cond(row[2], lambda: total + row[0], lambda: total), (total, row[1] + row[1])

    def function(first, *xs):
        last, ys = md.scan(step, first, xs, reverse=True)
        return last, *ys

    def results(function, device, flags):
        return [y.numpy().tolist() for y in function(*(md.tensor(x, device) for x in (rows[0][0], *rows, flags)))]

    tested = md.compile(function) if compiled else function
    for flags in ([True, False, True, True, False], [False, True, False, False, True]):
        assert results(tested, device, flags) == results(function, "reference", flags)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_loop_runs_its_whole_turns_and_then_the_steps_that_are_left(reverse, monkeypatch):
    monkeypatch.setattr(control, "MOST_STEPS", 3)
    device = GpuDevice("captured", CapturingRuntime(), "g++", lambda kernels: [Generated(kernels)])
    device.control = CapturedControlFlow(device, device.kernels, device.runtime)
    function = md.compile(lambda x: md.scan(lambda total, row: (total + row,) * 2, x[0] * 0, x, reverse=reverse)[1])
    x, way = np.arange(8 * 1027, dtype=np.int32).reshape(8, -1), np.s_[:: -1 if reverse else 1]
    for rows in (x, -x, x[::-1]):
        assert np.array_equal(function(md.tensor(rows, device)).numpy(), rows[way].cumsum(0)[way])
    assert device.runtime.flags
