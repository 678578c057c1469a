"""A GPU as a Device: memory, copies and captured launches on one stream, over any Runtime."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minidl.core.device import Buffer, Launch, Routine, Step, strided
from minidl.core.device import device as find_device
from minidl.devices.base import SolverDevice, sources_of
from minidl.devices.gpu.capture import Recorder
from minidl.devices.gpu.kernel_cache import KernelCache
from minidl.devices.gpu.runtime import Runtime
from minidl.ir.dtypes import UINT8, Array
from minidl.ir.operation import Choice
from minidl.ir.spec import Spec
from minidl.support.errors import DeviceMemoryError
from minidl.support.forks import Lock
from minidl.support.sizes import format_bytes
from minidl.tuning.solver import Solver

_NOTHING = Buffer(None, 0, 0, 0)


class GpuDevice(SolverDevice):
    """A GPU of any vendor. `solvers` makes its solvers, best first, from its kernel cache."""

    asynchronous = True
    alignment = 16  # The vendors' libraries and the generated kernels assume this.

    def __init__(
        self, name: str, runtime: Runtime, libraries: str, solvers: Callable[[KernelCache], Sequence[Solver]]
    ) -> None:
        self.runtime, self.kernels, self.recorder = runtime, KernelCache(runtime), Recorder(runtime)
        # While one thread captures the stream, another's launch would join that graph. The libraries' handles, too,
        # serve one thread at a time.
        self.exclusive = Lock()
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
        self.runtime.activate()
        with self.exclusive:  # Growing the pool may free blocks, which would spoil a capture.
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
            with self.exclusive:
                self.runtime.clear(buffer.address, spec.nbytes)
        else:
            host = np.array(array.transpose(spec.order), spec.dtype, order="C")  # The caller's may be pinned.
            with self.exclusive:
                self.runtime.upload(buffer.address, host, self.runtime.stream)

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
            with self.exclusive:
                self.runtime.copy(target.address, source.address, source.nbytes)

    def view(self, buffer: Buffer, spec: Spec) -> Any:
        self.synchronize()  # Whoever takes the array knows nothing of our stream.
        return self.runtime.export_array(buffer, spec)

    def adopt(self, foreign: Any) -> tuple[Buffer, Spec]:
        self.runtime.activate()
        return self.runtime.import_array(foreign, self.alignment)

    def routine(
        self, choices: Sequence[Choice], sizes: Sequence[int], bind: Callable[[Sequence[Buffer]], Launch]
    ) -> Routine:
        with self.exclusive:
            self.prepare(choices)  # Their kernels compile side by side.
            run, activate = super().routine(choices, sizes, bind), self.runtime.activate

        def routine(buffers: Sequence[Buffer]) -> None:
            activate()
            with self.exclusive:
                run(buffers)

        return routine

    def anticipate(self, choice: Choice) -> None:
        sources = sources_of(choice)
        with self.exclusive:
            self.kernels.start(sources)

    def compile(self, sources: Sequence[str]) -> None:
        with self.exclusive:
            self.kernels.compile(sources)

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
