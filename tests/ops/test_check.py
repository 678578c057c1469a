"""The checker of the op table notices the faults that it is there for."""

import numpy as np
import pytest

import minidl as md
from minidl.compiler import memory, program
from minidl.devices.base import HostDevice
from minidl.devices.reference.functions import NumpyFunctions
from tests.ops.check import check
from tests.ops.table import BY_NAME, case
from tests.support.arrays import normal


class Forgetful(NumpyFunctions):
    def run(self, op, inputs, outputs, workspace):
        before = outputs[0].flat[-1]
        super().run(op, inputs, outputs, workspace)
        outputs[0].flat[-1] = before


class Tf32(NumpyFunctions):
    def run(self, op, inputs, outputs, workspace):
        super().run(op, [x.astype(np.float16).astype(x.dtype) for x in inputs], outputs, workspace)


@pytest.mark.parametrize(("solver", "report"), [(Forgetful, "nan"), (Tf32, "Not equal")])
def test_an_unwritten_element_and_lost_precision_are_noticed(mode, solver, report):
    device = HostDevice("faulty", "", "", [solver()])
    with pytest.raises(AssertionError, match=report):
        check(BY_NAME["matmul"], device, mode is md.compile, case(normal(5, 8), normal(8, 3)))


def test_a_read_of_freed_arena_space_is_noticed_even_if_nothing_has_reused_it(monkeypatch):
    def freeing_early(lifetimes):
        plan = memory.plan_memory(lifetimes)
        return plan._replace(lifetimes={name: life._replace(last=life.first) for name, life in lifetimes.items()})

    monkeypatch.setattr(program, "plan_memory", freeing_early)
    with pytest.raises(AssertionError, match="nan"):
        check(BY_NAME["exp"], HostDevice("plain", "", "", [NumpyFunctions()]), True, case(normal(4)))
