"""One GPU as the driver sees it: its context, minidl's stream on it, and the kernels loaded there."""

import ctypes
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver

from minidl.core.device import Launch
from minidl.devices.cuda import nvrtc
from minidl.support.errors import DeviceError, DeviceMemoryError

LOADED_MODULES = 4096  # more stay loaded only while a compiled function uses them


def checked(result: tuple[Any, ...]) -> Any:
    """What a driver call returned, less its status."""
    if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise DeviceMemoryError("the GPU is out of memory. Use a smaller batch, or stop other programs that use it.")
    if result[0]:
        raise DeviceError(f"the CUDA driver reported {result[0].name}.")
    return result[1] if len(result) == 2 else result[1:]


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    number = checked(driver.cuDriverGetVersion())
    return number // 1000, number % 1000 // 10


class _Module:
    def __init__(self, cubin: bytes) -> None:
        self.handle = checked(driver.cuModuleLoadData(cubin))
        weakref.finalize(self, driver.cuModuleUnload, self.handle).atexit = False


class Gpu:
    def __init__(self, index: int, capability: tuple[int, int]) -> None:
        device = checked(driver.cuDeviceGet(index))
        count = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
        self.multiprocessors = int(checked(driver.cuDeviceGetAttribute(count, device)))
        self.name: str = checked(driver.cuDeviceGetName(128, device)).split(b"\0")[0].decode()
        self.index, self.architecture = index, f"sm_{capability[0]}{capability[1]}"
        nvrtc.require_support(self.architecture)
        self.uuid = bytes(checked(driver.cuDeviceGetUuid(device)).bytes)
        self.memory_bytes: int = checked(driver.cuDeviceTotalMem(device))
        self._context = checked(driver.cuDevicePrimaryCtxRetain(device))
        self.activate()
        self.stream = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
        self._modules: OrderedDict[str, _Module] = OrderedDict()
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()  # the CudaGraphs that are alive

    def activate(self) -> None:
        """Make this the calling thread's GPU. Another library, or another of our devices, may have changed that."""
        checked(driver.cuCtxSetCurrent(self._context))

    def synchronize(self) -> None:
        checked(driver.cuStreamSynchronize(self.stream))

    def compile(self, sources: Sequence[str]) -> None:
        missing = [source for source in dict.fromkeys(sources) if source not in self._modules]
        self.activate()
        for source, cubin in zip(missing, nvrtc.cached_cubins(missing, self.architecture), strict=True):
            self._modules[source] = _Module(cubin)

    def launcher(self, source: str, name: str, grid: tuple[int, int], threads: int, argument: bytes) -> Launch:
        """A launch of a kernel that takes one structure."""
        self.compile([source])
        self._modules.move_to_end(source)
        module = self._modules[source]
        while len(self._modules) > LOADED_MODULES:
            self.synchronize()
            self._modules.popitem(last=False)
        function = checked(driver.cuModuleGetFunction(module.handle, name.encode()))
        value = ctypes.create_string_buffer(argument, len(argument))
        arguments = (ctypes.c_void_p * 1)(ctypes.addressof(value))

        def launch(keep_alive: object = (module, value)) -> None:
            checked(
                driver.cuLaunchKernel(function, *grid, 1, threads, 1, 1, 0, self.stream, ctypes.addressof(arguments), 0)
            )

        return launch
