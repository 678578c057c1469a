"""The Runtime: the calls that a vendor's driver and compiler must answer for this package to use its GPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from minidl.core.device import Buffer
from minidl.core.relocation import Relocatable
from minidl.devices.gpu.target import Target
from minidl.ir.dtypes import Array
from minidl.ir.spec import Spec

Handle = Any  # one of the driver's streams, events, modules, graphs or graph nodes


class Compiler(Protocol):
    """A compiler of kernels for one target. It needs no GPU, and may be called from many threads."""

    name: str  # of the folder that its binaries are cached in
    version: str
    target: Target

    def compile(self, source: str) -> bytes: ...


class Conditions(ABC):
    """Parts of a captured graph that run only if, or while, a kernel has set a condition. Not every driver has them."""

    setter: str  # the source of a kernel's `set_condition(u64 condition, bool value)`

    @abstractmethod
    def is_capturing(self) -> bool: ...

    @abstractmethod
    def new(self) -> int:
        """During a capture, return a new condition."""

    @abstractmethod
    def capture(self, condition: int, record: Callable[[], None], repeats: bool) -> None:
        """During a capture, add the work of `record`, to run if a condition is set or, if it `repeats`, while it is."""


class Runtime(ABC):
    """One GPU as its driver sees it. Work goes to `stream`, and no call waits for it unless it says so."""

    compiler: Compiler
    name: str
    uuid: bytes
    memory_bytes: int
    stream: Handle
    # The pool calls this before it frees any memory, as the host may still have launches to make on it.
    before_freeing: Callable[[], None]

    @abstractmethod
    def activate(self) -> None:
        """Make this the calling thread's GPU. Another library, or another of our devices, may have changed that."""

    # Memory.

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer | None:
        """Return memory from a pool, or None if there is too little. `stream` may still be at work on it.

        It activates the GPU itself, if it needs to.
        """

    @abstractmethod
    def trim_pool(self) -> None:
        """Give the pool's unused memory back to the driver."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def allocate_pinned(self, nbytes: int) -> Array:
        """Return bytes on the host that the GPU can copy from on its own."""

    @abstractmethod
    def clear(self, address: int, nbytes: int) -> None: ...

    @abstractmethod
    def upload(self, address: int, host: Array, stream: Handle) -> None:
        """Copy in a contiguous array. Unless it is pinned, the caller may change it as soon as this returns."""

    @abstractmethod
    def download(self, host: Array, address: int) -> None: ...

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int) -> None: ...

    @abstractmethod
    def export_array(self, buffer: Buffer, spec: Spec) -> Any:
        """Return an array that shares the buffer's memory and speaks DLPack."""

    @abstractmethod
    def import_array(self, foreign: Any, alignment: int) -> tuple[Buffer, Spec]:
        """Return a DLPack exporter's memory, or a copy if no spec describes it, once its values are there."""

    # Streams and events.

    @abstractmethod
    def new_stream(self) -> Handle: ...

    @abstractmethod
    def synchronize(self, stream: Handle = None) -> None:
        """Wait for all the work on a stream, which is `self.stream` by default."""

    @abstractmethod
    def new_event(self, timed: bool) -> Handle: ...

    @abstractmethod
    def record_event(self, event: Handle, capturing: bool = False) -> None: ...

    @abstractmethod
    def wait_for_event(self, stream: Handle, event: Handle) -> None:
        """Hold back a stream's later work until the event has happened."""

    @abstractmethod
    def seconds_between(self, first: Handle, second: Handle) -> float: ...

    @abstractmethod
    def destroy_event(self, event: Handle) -> None: ...

    # Kernels.

    @abstractmethod
    def load_module(self, binary: bytes) -> Handle: ...

    @abstractmethod
    def unload_module(self, module: Handle) -> None: ...

    @abstractmethod
    def launcher(
        self,
        module: Handle,
        name: str,
        grid: tuple[int, int],
        threads: int,
        argument: bytes,
        early: bool = False,
        shared_bytes: int = 0,
    ) -> Relocatable:
        """Return a launch of a kernel that takes one structure.

        If `early`, it may start while the kernel before it still runs, and must call `await_previous_kernel`.
        `shared_bytes` is the size of its dynamic shared memory.
        """

    # Graphs.

    @abstractmethod
    def capture_graph(self, record: Callable[[], None]) -> Handle:
        """Return an executable graph of the work that `record` puts on `stream`."""

    @abstractmethod
    def captured_last(self) -> list[Handle]:
        """During a capture, return the nodes that the next launch would wait for."""

    @abstractmethod
    def capture_after(self, nodes: Sequence[Handle]) -> None:
        """During a capture, make the next launch wait for these nodes alone."""

    @abstractmethod
    def launch_graph(self, graph: Handle) -> None: ...

    @abstractmethod
    def destroy_graph(self, graph: Handle) -> None: ...
