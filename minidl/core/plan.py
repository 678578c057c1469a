"""The Plan: a plain call of which nothing is left to do but to allocate and to launch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from minidl.core.device import Buffer, Device, Launch, Routine
from minidl.core.sharing import borrow
from minidl.core.tensor import Tensor, new_tensor
from minidl.ir.operation import Choice
from minidl.ir.scope import CONVOLUTION_LIBRARIES, Scope
from minidl.ir.spec import Spec
from minidl.support.errors import DeviceMemoryError

_T = TypeVar("_T")

# A plan takes about 5 kB, but one of cuDNN's holds over 1 MB. The caches start afresh when they may hold so many.
MOST_LIBRARY_PLANS = 2048
_library_plans = 0
_clear_caches: list[Callable[[], None]] = []


def plan_cache(size: int) -> Callable[[Callable[..., _T]], Callable[..., _T]]:
    """Return an `lru_cache` for a function whose results hold plans."""

    def decorate(function: Callable[..., _T]) -> Callable[..., _T]:
        cached = functools.lru_cache(size)(function)
        _clear_caches.append(cached.cache_clear)
        return cached

    return decorate


def _count_library_plans(choices: Sequence[Choice]) -> None:
    global _library_plans
    _library_plans += sum(choice.engine in CONVOLUTION_LIBRARIES for choice in choices)
    if _library_plans > MOST_LIBRARY_PLANS:
        _library_plans = 0
        for clear in _clear_caches:
            clear()


class Output(NamedTuple):
    """Where one of a plan's outputs lies."""

    spec: Spec
    buffer: int  # Its position among the routine's buffers.
    start: int = 0  # In bytes.


def _launch_nothing(buffers: Sequence[Buffer]) -> None:
    pass


class Plan:
    """A function from tensors of known specs to others. It tells no tape, and keeps no memory between calls.

    Its routine takes the buffers of `inputs` tensors, then the `constants`, new buffers of these `sizes`, and one of
    scratch. If there is no memory for the scratch, `leaner` may give a plan that needs less.
    """

    copies_view = False  # Whether the caller should copy its output, a view that would keep much memory alive.

    def __init__(
        self,
        device: Device,
        inputs: int,
        outputs: Sequence[Output],
        sizes: Sequence[int] = (),
        routine: Routine = _launch_nothing,
        scratch_bytes: int = 0,
        choices: Sequence[Choice] = (),
        constants: Sequence[Buffer] = (),
        leaner: Callable[[], Plan | None] | None = None,
    ) -> None:
        # Thousands of plans are kept, and the garbage collector passes over their tuples of numbers but not over lists.
        self.device, self.routine, self.scratch_bytes, self.constants = device, routine, scratch_bytes, tuple(constants)
        self.choices, self._inputs, self._sizes, self._leaner = choices, inputs, tuple(sizes), leaner
        self._convolutions = tuple([choice for choice in choices if choice.problem.op.direction])
        _count_library_plans(choices)
        self._no_scratch = device.no_bytes
        self._specs = [Tensor(y.spec)._spec for y in outputs]  # That refuses a size past the limit.
        self._outputs = tuple([(y.buffer, y.start, y.spec.nbytes) for y in outputs])
        self._views = tuple([(position, y.buffer) for position, y in enumerate(outputs) if y.buffer < inputs])
        self._first_new = inputs + len(constants)
        self._gives_new_buffers = [*self._outputs] == [(n, 0, size) for n, size in enumerate(sizes, self._first_new)]

    def run(self, buffers: list[Buffer], scope: Scope) -> list[Buffer]:
        """Return the outputs' buffers, given a list of the inputs' that it may change."""
        allocate = self.device.allocate
        buffers += self.constants
        for size in self._sizes:
            buffers.append(allocate(size))
        try:
            buffers.append(allocate(self.scratch_bytes) if self.scratch_bytes else self._no_scratch)
        except DeviceMemoryError:
            del buffers[self._inputs :]
            if self._leaner is None or (leaner := self._leaner()) is None:
                raise
            return leaner.run(buffers, scope)
        self.routine(buffers)
        if scope.log is not None:
            for choice in self._convolutions:
                scope.log.note(choice, scope, self.device)
        if self._gives_new_buffers:
            return buffers[self._first_new : -1]
        return [buffers[position].part(start, nbytes) for position, start, nbytes in self._outputs]

    def __call__(self, inputs: Sequence[Tensor], scope: Scope) -> tuple[Tensor, ...]:
        # This runs for every plain op, and for so few items a loop is quicker than a comprehension.
        buffers, device = [], self.device
        outputs: list[Tensor] = []
        for x in inputs:
            buffers.append(x._buffer or x._storage)
        buffers = self.run(buffers, scope)
        for spec in self._specs:
            outputs.append(new_tensor(spec, device, buffers[len(outputs)]))
        for position, base in self._views:
            borrow(outputs[position], inputs[base])
        return tuple(outputs)


def in_new_buffers(inputs: int, specs: Sequence[Spec]) -> tuple[list[Output], list[int]]:
    """Return a plan's `outputs` and `sizes`, if it has no constants and each output has a buffer of its own."""
    return [Output(spec, position) for position, spec in enumerate(specs, inputs)], [spec.nbytes for spec in specs]


def plan_of_choice(choice: Choice, device: Device, scope: Scope) -> Plan:
    """Return the plan that runs one solver's way to one problem. `scope` is that in which it was chosen."""
    scope = Scope(scope.settings, engine=scope.engine)  # The plan must keep no layer alive.
    problem, workspace, count = choice.problem, choice.workspace_bytes, len(choice.problem.inputs)
    outputs, sizes = in_new_buffers(count, problem.outputs)

    def bind(buffers: Sequence[Buffer]) -> Launch:
        return device.bind(choice, buffers[:count], buffers[count:-1], buffers[-1])

    def leaner() -> Plan:
        short = scope.short_of_memory(workspace)
        return plan_of_choice(device.choose(problem, short), device, short)

    routine = device.routine([choice], [*(spec.nbytes for spec in problem.inputs), *sizes, workspace], bind)
    may_change = problem.op.contraction and not scope.settings.deterministic  # Another algorithm gives other bits.
    return Plan(device, count, outputs, sizes, routine, workspace, [choice], leaner=leaner if may_change else None)
