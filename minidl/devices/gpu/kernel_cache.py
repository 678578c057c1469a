"""The kernel cache: binaries on disk, and the modules that are loaded on a GPU."""

import os
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Protocol

from minidl.core.device import Launch
from minidl.devices.gpu.runtime import Compiler, Runtime
from minidl.devices.gpu.sources import headers
from minidl.devices.gpu.target import Target
from minidl.support.files import cached_kernel

LOADED_MODULES = 4096  # More stay loaded only while a compiled function uses them.


class Runner(Protocol):
    """What a solver needs in order to run kernels from their source."""

    target: Target

    def compile(self, sources: Sequence[str]) -> None: ...

    def launcher(
        self,
        source: str,
        name: str,
        grid: tuple[int, int],
        threads: int,
        argument: bytes,
        early: bool = False,
        shared_bytes: int = 0,
    ) -> Launch: ...


def binary_of(compiler: Compiler, source: str) -> bytes:
    """Return a source's binary, from the disk or else from the compiler."""
    identity = [compiler.version, compiler.target.architecture, source, *headers(compiler.target).values()]
    return cached_kernel(compiler.name, "\0".join(identity).encode(), lambda: compiler.compile(source))


class _Module:
    """A loaded binary, which is unloaded when nothing refers to it."""

    def __init__(self, runtime: Runtime, binary: bytes) -> None:
        self.handle = runtime.load_module(binary)
        weakref.finalize(self, runtime.unload_module, self.handle).atexit = False


class KernelCache:
    """The Runner of a real GPU. It keeps the most recently used modules loaded."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.target = runtime, runtime.compiler.target
        self._modules: OrderedDict[str, _Module] = OrderedDict()
        self._compilers = ThreadPoolExecutor(os.cpu_count(), "minidl-compiler")  # They release the interpreter's lock.
        self._started: dict[str, Future[bytes]] = {}

    def start(self, sources: Sequence[str]) -> list[Future[bytes]]:
        """Begin to compile kernels on the other cores. Return at once, with those that have yet to be loaded."""
        with suppress(RuntimeError):  # Python refuses new work once the main thread has ended.
            for source in sources:
                if source not in self._modules and source not in self._started:
                    self._started[source] = self._compilers.submit(binary_of, self.runtime.compiler, source)
        return [self._started[source] for source in sources if source in self._started]

    def compile(self, sources: Sequence[str]) -> None:
        missing = [source for source in dict.fromkeys(sources) if source not in self._modules]
        if len(missing) > 1:
            self.start(missing)
        self.runtime.activate()
        try:
            for source in missing:
                started = self._started.pop(source, None)
                binary = started.result() if started else binary_of(self.runtime.compiler, source)
                self._modules[source] = _Module(self.runtime, binary)
        except BaseException:  # After an error or Ctrl-C, the process should not have to wait for the rest.
            self._started = {source: each for source, each in self._started.items() if not each.cancel()}
            raise

    def launcher(
        self,
        source: str,
        name: str,
        grid: tuple[int, int],
        threads: int,
        argument: bytes,
        early: bool = False,
        shared_bytes: int = 0,
    ) -> Launch:
        """Return a launch of a kernel that takes one structure."""
        self.compile([source])
        self._modules.move_to_end(source)
        module = self._modules[source]
        while len(self._modules) > LOADED_MODULES:
            self.runtime.synchronize()
            self._modules.popitem(last=False)
        launch = self.runtime.launcher(module.handle, name, grid, threads, argument, early, shared_bytes)
        launch.keep = launch.keep, module
        return launch
