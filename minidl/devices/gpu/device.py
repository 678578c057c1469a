"""A GPU as a Device: memory, copies and captured launches on one stream, over any Runtime."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minidl.core.device import Buffer, Launch, Routine, Step, strided
from minidl.core.device import device as find_device
from minidl.devices.base import SolverDevice, sources_of
from minidl.devices.gpu.backlog import Backlog
from minidl.devices.gpu.capture import Recorder
from minidl.devices.gpu.kernel_cache import KernelCache
from minidl.devices.gpu.runtime import Runtime
from minidl.ir.dtypes import UINT8, Array
from minidl.ir.operation import Choice, Problem
from minidl.ir.scope import Scope
from minidl.ir.spec import Spec
from minidl.support.errors import DeviceMemoryError
from minidl.support.sizes import format_bytes
from minidl.tuning.solver import Binding, Solver

_NOTHING = Buffer(None, 0, 0, 0)


class _Foreign(NamedTuple):
    """Memory of another library's, which may reuse it as soon as we let go."""

    memory: Any


def _without_hold(buffer: Buffer) -> Buffer:
    """Return a buffer that the pool may hand out again. Work that waits its turn on the stream needs no more."""
    return buffer if isinstance(buffer.memory, _Foreign) else buffer._replace(memory=None)


class GpuDevice(SolverDevice):
    """A GPU of any vendor. `solvers` makes its solvers, best first, from its kernel cache."""

    asynchronous = overwrites_rows = True
    alignment = 16  # The vendors' libraries and the generated kernels assume this.

    def __init__(
        self, name: str, runtime: Runtime, libraries: str, solvers: Callable[[KernelCache], Sequence[Solver]]
    ) -> None:
        self.runtime, self.kernels, self.recorder = runtime, KernelCache(runtime), Recorder(runtime)
        # While one thread captures the stream, another's launch would join that graph. The libraries' handles, too,
        # serve one thread at a time.
        self.exclusive = self._backlog = Backlog(runtime.activate)
        runtime.before_freeing = self._backlog.catch_up
        self._sending, self._launched = runtime.new_stream(), runtime.new_event(timed=False)
        target, memory = runtime.compiler.target, format_bytes(runtime.memory_bytes)
        hardware = f"{runtime.name}, {target.architecture}, {target.multiprocessors} multiprocessors, {memory}"
        super().__init__(name, hardware, libraries, solvers(self.kernels))
        for solver in self.selector.solvers:
            solver.takes_placeholders = True

    def __eq__(self, other: object) -> bool:
        kind = self.name.partition(":")[0]
        return super().__eq__(other) or (isinstance(other, str) and other == kind and find_device(kind) is self)

    __hash__ = SolverDevice.__hash__

    def allocate(self, nbytes: int) -> Buffer:
        if not nbytes:
            return _NOTHING
        with self._backlog.lock:  # Growing the pool may free blocks, which would spoil a capture.
            buffer = self.runtime.allocate(nbytes)
        if buffer is None:
            free = format_bytes(self.runtime.free_bytes())
            raise DeviceMemoryError(
                f"{self} cannot allocate {format_bytes(nbytes)}, with {free} free. Use a smaller batch."
            )
        return buffer

    def write(self, buffer: Buffer, spec: Spec, array: Array) -> None:
        if not spec.nbytes:
            return
        self.runtime.activate()
        is_one_zero_repeated = not any(array.strides) and not any(array.flat[:1].tobytes())
        if is_one_zero_repeated:
            self._backlog.add(functools.partial(self.runtime.clear, buffer.address, spec.nbytes))
        else:
            host = np.array(array.transpose(spec.order), spec.dtype, order="C")  # The caller's may be pinned.
            self._backlog.add(functools.partial(self.runtime.upload, buffer.address, host, self.runtime.stream))

    def pinned(self, nbytes: int) -> Array:
        self.runtime.activate()
        return self.runtime.allocate_pinned(nbytes)

    def send(self, buffer: Buffer, pinned: Array) -> None:
        self.runtime.activate()
        # The pool may have handed out memory that earlier launches still use, so the second stream waits for them.
        with self.exclusive:
            self.runtime.record_event(self._launched)
            self.runtime.wait_for_event(self._sending, self._launched)
        self.runtime.upload(buffer.address, pinned, self._sending)

    def await_sent(self) -> None:
        self.runtime.activate()
        self.runtime.synchronize(self._sending)

    def read(self, buffer: Buffer, spec: Spec) -> Array:
        host = np.empty(spec.nbytes, UINT8)
        if spec.nbytes:
            self.runtime.activate()
            with self.exclusive:
                self.runtime.download(host, buffer.address)
                self.runtime.synchronize()
        return np.asarray(strided(host, 0, spec), order="C")

    def copy(self, target: Buffer, source: Buffer) -> None:
        if source.nbytes:
            self.runtime.activate()
            target, source = _without_hold(target), _without_hold(source)
            self._backlog.add(lambda: self.runtime.copy(target.address, source.address, source.nbytes))

    def view(self, buffer: Buffer, spec: Spec) -> Any:
        self.synchronize()  # Whoever takes the array knows nothing of our stream.
        if isinstance(buffer.memory, _Foreign):
            buffer = buffer._replace(memory=buffer.memory.memory)
        return self.runtime.export_array(buffer, spec)

    def adopt(self, foreign: Any) -> tuple[Buffer, Spec]:
        self.runtime.activate()
        buffer, spec = self.runtime.import_array(foreign, self.alignment)
        return buffer._replace(memory=_Foreign(buffer.memory)), spec

    def choose(self, problem: Problem, scope: Scope) -> Choice:
        with self._backlog.lock:
            return self._choose(problem, scope)

    def routine(
        self, choices: Sequence[Choice], sizes: Sequence[int], bind: Callable[[Sequence[Buffer]], Launch]
    ) -> Routine:
        backlog, activate, run = self._backlog, self.runtime.activate, None
        bound = functools.cache(functools.partial(super().routine, choices, sizes, bind))
        may_wait = all(Binding.of(choice).solver.takes_placeholders for choice in choices)
        with backlog.lock:
            compiling = self.kernels.start([source for choice in choices for source in sources_of(choice)])

        def when_compiled(buffers: Sequence[Buffer]) -> None:
            nonlocal run, compiling
            run, compiling = bound(), []
            run(buffers)

        def routine(buffers: Sequence[Buffer]) -> None:
            activate()
            with backlog.lock if may_wait else backlog:
                if run is not None and not backlog.waiting:
                    run(buffers)
                elif may_wait:
                    backlog.add(functools.partial(when_compiled, [*map(_without_hold, buffers)]), compiling)
                else:
                    when_compiled(buffers)

        return routine

    def anticipate(self, choice: Choice) -> None:
        sources = sources_of(choice)
        with self._backlog.lock:
            self.kernels.start(sources)

    def compile(self, sources: Sequence[str]) -> None:
        with self._backlog.lock:
            self.kernels.compile(sources)

    def free_bytes(self) -> int:
        self.runtime.activate()
        return self.runtime.free_bytes()

    def release_unused_memory(self) -> None:
        self.runtime.activate()
        with self.exclusive:
            self.runtime.trim_pool()

    def synchronize(self) -> None:
        self.runtime.activate()
        with self.exclusive:
            self.runtime.synchronize()

    def capture(self, steps: Sequence[Step]) -> Launch:
        with self.exclusive:
            return self.recorder.capture(steps)

    def time_each(self, launches: Sequence[Launch]) -> list[float]:
        with self.exclusive:
            return self.recorder.time_each(launches)
