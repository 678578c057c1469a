"""One GPU as the driver sees it: its context, minidl's stream on it, and the kernels loaded there."""

import ctypes
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import cupy
from cuda.bindings import driver

from minidl.core.errors import DeviceError, DeviceMemoryError
from minidl.core.op import Launch
from minidl.devices.cuda import nvrtc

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
    def __init__(self, index: int) -> None:
        device, attribute = checked(driver.cuDeviceGet(index)), driver.CUdevice_attribute
        major, minor, self.multiprocessors = (
            int(checked(driver.cuDeviceGetAttribute(getattr(attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device)))
            for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
        )
        self.name: str = checked(driver.cuDeviceGetName(128, device)).split(b"\0")[0].decode()
        if (major, minor) < (7, 5):
            raise DeviceError(f"{self.name} has compute capability {major}.{minor}, but CUDA 13 needs 7.5 or more.")
        self.index, self.architecture = index, f"sm_{major}{minor}"
        self.uuid = bytes(checked(driver.cuDeviceGetUuid(device)).bytes)
        self.memory_bytes: int = checked(driver.cuDeviceTotalMem(device))
        self._context = checked(driver.cuDevicePrimaryCtxRetain(device))
        self.activate()
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self.stream = driver.CUstream(self._stream.ptr)
        self._modules: OrderedDict[str, _Module] = OrderedDict()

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
