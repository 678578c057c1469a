"""Comparing a candidate with the reference before its first use, for solvers that no test has run on their hardware."""

from minidl.core.device import Device
from minidl.ir.operation import Problem
from minidl.support.errors import DeviceError, LibraryError
from minidl.support.files import cached_kernel, warn_once
from minidl.tuning.measure import Bench
from minidl.tuning.solver import Binding


def fault_on_first_use(device: Device, problem: Problem, binding: Binding) -> str | None:
    """Return what is wrong with a candidate that needs proof, and warn of it. A pass is kept beside the kernels."""
    if not binding.solver.needs_proof:
        return None

    def prove() -> bytes:
        _, fault = Bench(device, problem).check(binding)
        if fault:
            raise DeviceError(fault)
        return b"proven"

    identity = repr((binding.solver.name, binding.candidate, binding.context[:4], problem.op, tuple(problem.inputs)))
    try:
        cached_kernel("proofs", identity.encode(), prove)
    except LibraryError:
        raise
    except DeviceError as error:
        name, fault = f"{binding.solver.engine} {binding.candidate.algorithm}", str(error).rstrip(".")
        warn_once(identity, f"{name} is not used for {problem}, as it failed its check: {fault}.")
        return fault
    return None
