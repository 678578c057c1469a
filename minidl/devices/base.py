"""What the devices share: running problems through the selector and, for two of them, host memory."""

import ctypes
import functools
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from minidl.core.device import Buffer, Device, Launch, Routine, strided
from minidl.core.relocation import relocated
from minidl.devices.control import ControlFlow
from minidl.ir.dtypes import Array, as_dtype
from minidl.ir.operation import Choice, Operation, Problem
from minidl.ir.scope import Scope
from minidl.ir.spec import Spec
from minidl.support.errors import DeviceMemoryError
from minidl.support.forks import Lock
from minidl.support.host_memory import free_host_bytes
from minidl.support.sizes import format_bytes
from minidl.tuning.selector import Selector
from minidl.tuning.solver import Binding, Context, Solver

_context = functools.lru_cache(maxsize=64)(Context)  # Every choice that is remembered holds one.


def sources_of(choice: Choice) -> list[str]:
    """Return the sources of the kernels that a choice launches."""
    return Binding.of(choice).sources(choice.problem)


class SolverDevice(Device):
    """A device that runs each problem by the solver that its selector chooses."""

    def __init__(self, name: str, hardware: str, libraries: str, solvers: Sequence[Solver]) -> None:
        self.name, self.hardware, self.libraries = name, hardware, libraries
        self.selector = Selector(self, solvers)
        self.control = ControlFlow(self)
        self._choosing = Lock()

    def describe(self) -> str:
        return f"{self.hardware}; {self.libraries}"

    def supports(self, op: type[Operation]) -> bool:
        return any(issubclass(op, solver.ops) for solver in self.selector.solvers)

    def choose(self, problem: Problem, scope: Scope) -> Choice:
        with self.exclusive, self._choosing:
            return self._choose(problem, scope)

    def _choose(self, problem: Problem, scope: Scope) -> Choice:
        if isinstance(problem.op, self.control.ops):
            return self.control.choose(problem, self.context(scope))
        return self.selector.choose(problem, self.context(scope), scope)

    def beats_decomposition(self, choice: Choice) -> bool:
        solver, _, context = Binding.of(choice)
        return (solver.whole_at_open_sizes and not context.fixed_sizes) or solver.beats_decomposition(choice.problem)

    def context(self, scope: Scope) -> Context:
        settings = scope.settings
        return _context(self.hardware, self.libraries, settings.precision, settings.deterministic, scope.fixed_sizes)

    def prepare(self, choices: Sequence[Choice]) -> None:
        self.compile([source for choice in choices for source in sources_of(choice)])

    def bind(self, choice: Choice, inputs: Sequence[Buffer], outputs: Sequence[Buffer], workspace: Buffer) -> Launch:
        return Binding.of(choice).bind(choice.problem, inputs, outputs, workspace)

    def routine(
        self, choices: Sequence[Choice], sizes: Sequence[int], bind: Callable[[Sequence[Buffer]], Launch]
    ) -> Routine:
        self.prepare(choices)  # Their kernels compile side by side.
        takes_placeholders = all(Binding.of(choice).solver.takes_placeholders for choice in choices)
        return (takes_placeholders and relocated(bind, sizes)) or super().routine(choices, sizes, bind)


def shared_spec(array: Any, address: int, alignment: int) -> Spec | None:
    """Return the spec under which another library's array can be used where it lies, if there is one."""
    dtype = as_dtype(array.dtype)
    steps = [stride if size > 1 else 0 for size, stride in zip(array.shape, array.strides, strict=True)]
    if address % alignment or any(step < 0 or step % dtype.itemsize for step in steps):
        return None
    return Spec.strided(array.shape, dtype, [step // dtype.itemsize for step in steps])


def as_array(buffer: Buffer, spec: Spec) -> Array:
    """A host buffer as an array, sharing its memory."""
    return strided(buffer.memory, buffer.offset, spec)


def host_buffer(nbytes: int) -> Buffer:
    """Return new memory of NumPy's that starts on a cache line."""
    memory = np.empty(nbytes + HostDevice.ALIGNMENT, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))  # `memory.ctypes` is far slower.
    return Buffer(memory, 0, memory.size, address).part(-address % HostDevice.ALIGNMENT, nbytes)


class HostDevice(SolverDevice):
    """A device whose memory is NumPy's."""

    ALIGNMENT = 64
    on_host = True

    def free_bytes(self) -> int | None:
        return free_host_bytes()

    def allocate(self, nbytes: int) -> Buffer:
        try:
            return host_buffer(nbytes)
        except (MemoryError, ValueError):
            raise DeviceMemoryError(f"{self} cannot allocate {format_bytes(nbytes)}. Use a smaller batch.") from None

    def write(self, buffer: Buffer, spec: Spec, array: Array) -> None:
        np.copyto(as_array(buffer, spec), array, casting="unsafe")

    def read(self, buffer: Buffer, spec: Spec) -> Array:
        return as_array(buffer, spec).copy(order="C")

    def copy(self, target: Buffer, source: Buffer) -> None:
        count = source.nbytes
        target.memory[target.offset : target.offset + count] = source.memory[source.offset : source.offset + count]

    def view(self, buffer: Buffer, spec: Spec) -> Array:
        return as_array(buffer, spec)

    def adopt(self, foreign: Any) -> tuple[Buffer, Spec]:
        array = np.from_dlpack(foreign)
        if spec := shared_spec(array, array.ctypes.data, array.itemsize):
            memory = as_strided(array, (spec.span,), (array.itemsize,)).view(np.uint8)
            return Buffer(memory, 0, spec.nbytes, array.ctypes.data), spec
        spec = Spec(array.shape, as_dtype(array.dtype))
        buffer = self.allocate(spec.nbytes)
        self.write(buffer, spec, array)
        return buffer, spec

    def time_each(self, launches: Sequence[Launch]) -> list[float]:
        return [timeit.timeit(launch, number=1) for launch in launches]
