"""Looking into a device while it runs: which solvers it chooses, and whether they read memory that nobody wrote."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np

from minidl.compiler.executor import Buffers
from minidl.core.device import OnHost, in_order
from minidl.ir.dtypes import UINT8
from minidl.ir.spec import Spec


@contextmanager
def choices_of(device):
    """Collect every Choice that the device makes inside the block."""
    made, choose = [], device.choose

    def noting(problem, scope):
        made.append(choose(problem, scope))
        return made[-1]

    device.revision += 1  # Plain calls that were seen before would not ask again.
    with mock.patch.object(device, "choose", noting):
        yield made


@contextmanager
def poisoned(device):
    """Fill new buffers, and arena space from the moment that it is free, with bytes that are NaN in any float type."""
    allocate, steps = device.allocate, Buffers.steps

    def allocate_poisoned(nbytes):
        buffer = allocate(nbytes)
        if nbytes:
            device.write(buffer, Spec((nbytes,), UINT8), np.full(nbytes, 0xFF, UINT8))
        return buffer

    def steps_with_poison(buffers):
        lifetimes = {name: life for name, life in buffers.schedule.memory.lifetimes.items() if life.nbytes}
        poison = allocate_poisoned(max((life.nbytes for life in lifetimes.values()), default=0))

        def spoiling(number, step):
            dead = [buffers.of(name) for name, life in lifetimes.items() if life.last == number]
            copies = [partial(device.copy, buffer, poison.part(0, buffer.nbytes)) for buffer in dead]
            launch = in_order([step.launch, *copies])
            launch = OnHost(launch) if isinstance(step.launch, OnHost) else launch
            return step._replace(launch=launch, writes=[*step.writes, *dead])

        return [spoiling(number, step) for number, step in enumerate(steps(buffers))]

    with (
        mock.patch.object(device, "allocate", allocate_poisoned),
        mock.patch.object(Buffers, "steps", steps_with_poison),
    ):
        yield


def is_gpu(device):
    return device.name.startswith("cuda")
