"""The kernel cache: binaries on disk, and the modules that are loaded on a GPU."""

import functools
import os
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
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

    def launcher(self, source: str, name: str, grid: tuple[int, int], threads: int, argument: bytes) -> Launch: ...


def _binary(compiler: Compiler, source: str) -> bytes:
    identity = [compiler.version, compiler.target.architecture, source, *headers(compiler.target).values()]
    return cached_kernel(compiler.name, "\0".join(identity).encode(), lambda: compiler.compile(source))


def binaries(compiler: Compiler, sources: Sequence[str]) -> list[bytes]:
    """Return each source's binary, from the disk or else compiled on all cores."""
    if len(sources) < 2:
        return [_binary(compiler, source) for source in sources]
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # The compilers release the interpreter's lock.
        return list(pool.map(functools.partial(_binary, compiler), sources))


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

    def compile(self, sources: Sequence[str]) -> None:
        missing = [source for source in dict.fromkeys(sources) if source not in self._modules]
        self.runtime.activate()
        for source, binary in zip(missing, binaries(self.runtime.compiler, missing), strict=True):
            self._modules[source] = _Module(self.runtime, binary)

    def launcher(self, source: str, name: str, grid: tuple[int, int], threads: int, argument: bytes) -> Launch:
        """Return a launch of a kernel that takes one structure."""
        self.compile([source])
        self._modules.move_to_end(source)
        module = self._modules[source]
        while len(self._modules) > LOADED_MODULES:
            self.runtime.synchronize()
            self._modules.popitem(last=False)
        start = self.runtime.launcher(module.handle, name, grid, threads, argument)

        def launch(keep_loaded: _Module = module) -> None:
            start()

        return launch
