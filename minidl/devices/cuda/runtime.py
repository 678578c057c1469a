"""The Runtime of NVIDIA's GPUs: the CUDA driver, and CuPy for the memory pool and for DLPack."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver

from minidl.core.device import Buffer
from minidl.core.relocation import Relocatable
from minidl.devices.base import shared_spec
from minidl.devices.cuda.nvrtc import Nvrtc, nvidia_target
from minidl.devices.gpu.runtime import Handle, Runtime
from minidl.ir.dtypes import UINT8, Array, as_dtype
from minidl.ir.spec import Spec
from minidl.support.errors import DeviceError, DeviceMemoryError

POOL_SLACK = 2**28  # bytes
# From CUDA 13 on, the calls on a capture's dependencies also take and return data about each edge.
NO_EDGE_DATA = (None,) if driver.CUDA_VERSION >= 13000 else ()
CAPTURE_MODE = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


def checked(result: tuple[Any, ...]) -> Any:
    """Return a driver call's results without its status, or raise the error that the status stands for."""
    if result[0]:
        if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise DeviceMemoryError(
                "the GPU is out of memory. Use a smaller batch, or stop other programs that use it."
            )
        raise DeviceError(f"the CUDA driver reported {result[0].name}.")
    return result[1] if len(result) == 2 else result[1:]


def _entry_point(name: str, since: int, arguments: int, may_wait: bool) -> Any:
    """Return a function of the driver's that takes pointers, as it has been since a version of CUDA.

    Through ctypes, with its arguments made beforehand, a call costs a fraction of what it does through the bindings.
    One that never waits keeps the interpreter's lock, which a loader's thread would be slow to give back.
    """
    address, _ = checked(driver.cuGetProcAddress(name.encode(), since, 0))
    prototype = ctypes.CFUNCTYPE if may_wait else ctypes.PYFUNCTYPE
    return prototype(ctypes.c_int, *[ctypes.c_void_p] * arguments)(int(address))


def driver_version() -> tuple[int, int]:
    """Return the newest version of CUDA that the driver supports."""
    number = checked(driver.cuDriverGetVersion())
    return number // 1000, number % 1000 // 10


class CudaRuntime(Runtime):
    def __init__(self, index: int, capability: tuple[int, int]) -> None:
        device = checked(driver.cuDeviceGet(index))
        count = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
        multiprocessors = int(checked(driver.cuDeviceGetAttribute(count, device)))
        self.compiler = Nvrtc(nvidia_target(f"sm_{capability[0]}{capability[1]}", multiprocessors))
        self.name = checked(driver.cuDeviceGetName(128, device)).split(b"\0")[0].decode()
        self.uuid = bytes(checked(driver.cuDeviceGetUuid(device)).bytes)
        self.memory_bytes = checked(driver.cuDeviceTotalMem(device))
        context = ctypes.c_void_p(int(checked(driver.cuDevicePrimaryCtxRetain(device))))
        self._set_context = functools.partial(_entry_point("cuCtxSetCurrent", 4000, 1, may_wait=False), context)
        self._launch_kernel = _entry_point("cuLaunchKernelEx", 11060, 4, may_wait=True)
        self._launches_early = capability >= (9, 0) and driver_version() >= (12, 3)  # as graphs can from then on
        self._has_clusters = capability >= (9, 0)
        self.activate()
        self.stream = self.new_stream()
        # The pool is our own. All work on it goes through one stream, so freed memory can be reused at once.
        self.pool = cupy.cuda.MemoryPool(self._grow_pool)
        self.pool_bound, self.before_freeing = POOL_SLACK, lambda: None

    def activate(self) -> None:
        if status := self._set_context():
            checked((driver.CUresult(status),))

    def allocate(self, nbytes: int) -> Buffer | None:
        self._set_context()  # CuPy has a pool for each GPU. It reports a context that has failed.
        try:
            memory = self.pool.malloc(nbytes)
        except (cupy.cuda.memory.OutOfMemoryError, OverflowError):
            return None
        return tuple.__new__(Buffer, (memory, 0, nbytes, memory.ptr))  # Calling the class takes twice as long.

    def _grow_pool(self, nbytes: int) -> Any:
        """Return new memory. Changing sizes leave blocks that nothing fits, so the pool keeps to twice its peak use."""
        bound = max(self.pool_bound, 2 * (self.pool.used_bytes() + nbytes))
        if self.pool.total_bytes() > bound:
            self.trim_pool()
        try:
            memory = cupy.cuda.Memory(nbytes)
        except cupy.cuda.runtime.CUDARuntimeError:  # CuPy trims the pool, and tries again.
            self.before_freeing()
            raise
        self.pool_bound = bound  # A request that fails is no use of memory.
        return cupy.cuda.MemoryPointer(memory, 0)

    def trim_pool(self) -> None:
        self.before_freeing()
        self.pool.free_all_blocks()

    def free_bytes(self) -> int:
        return int(checked(driver.cuMemGetInfo())[0])

    def allocate_pinned(self, nbytes: int) -> Array:
        return np.frombuffer(cupy.cuda.alloc_pinned_memory(nbytes), UINT8, nbytes)

    def clear(self, address: int, nbytes: int) -> None:
        checked(driver.cuMemsetD8Async(address, 0, nbytes, self.stream))

    def upload(self, address: int, host: Array, stream: Handle) -> None:
        checked(driver.cuMemcpyHtoDAsync(address, host.ctypes.data, host.nbytes, stream))

    def download(self, host: Array, address: int) -> None:
        checked(driver.cuMemcpyDtoHAsync(host.ctypes.data, address, host.nbytes, self.stream))

    def copy(self, target: int, source: int, nbytes: int) -> None:
        checked(driver.cuMemcpyDtoDAsync(target, source, nbytes, self.stream))

    def export_array(self, buffer: Buffer, spec: Spec) -> Any:
        if not spec.size:
            return cupy.empty(spec.shape, spec.dtype)
        strides = [stride * spec.dtype.itemsize for stride in spec.strides]
        first = buffer.offset + spec.offset * spec.dtype.itemsize
        return cupy.ndarray(spec.shape, spec.dtype, buffer.memory + first, strides)

    def import_array(self, foreign: Any, alignment: int) -> tuple[Buffer, Spec]:
        array = cupy.from_dlpack(foreign)
        spec = shared_spec(array, array.data.ptr, alignment)
        if spec is None:
            spec = Spec(array.shape, as_dtype(array.dtype))
            array = array.copy(order="C")
        cupy.cuda.get_current_stream().synchronize()
        return Buffer(array.data, 0, spec.nbytes, array.data.ptr), spec

    def new_stream(self) -> Handle:
        return checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value))

    def synchronize(self, stream: Handle = None) -> None:
        checked(driver.cuStreamSynchronize(self.stream if stream is None else stream))

    def new_event(self, timed: bool) -> Handle:
        return checked(driver.cuEventCreate(0 if timed else driver.CUevent_flags.CU_EVENT_DISABLE_TIMING.value))

    def record_event(self, event: Handle, capturing: bool = False) -> None:
        flags = driver.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL if capturing else 0
        checked(driver.cuEventRecordWithFlags(event, self.stream, flags))

    def wait_for_event(self, stream: Handle, event: Handle) -> None:
        checked(driver.cuStreamWaitEvent(stream, event, 0))

    def seconds_between(self, first: Handle, second: Handle) -> float:
        return float(checked(driver.cuEventElapsedTime(first, second))) / 1000

    def destroy_event(self, event: Handle) -> None:
        driver.cuEventDestroy(event)

    def load_module(self, binary: bytes) -> Handle:
        return checked(driver.cuModuleLoadData(binary))

    def unload_module(self, module: Handle) -> None:
        driver.cuModuleUnload(module)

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
        function, config = checked(driver.cuModuleGetFunction(module, name.encode())), driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.hStream, config.sharedMemBytes = self.stream, shared_bytes
        if shared_bytes:
            most_shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(function, most_shared, shared_bytes))
        if early and self._launches_early:
            attribute = driver.CUlaunchAttribute()
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        if self._has_clusters:  # A kernel may then ask for clusters of more than eight blocks.
            allowed = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            checked(driver.cuFuncSetAttribute(function, allowed, 1))
        value = ctypes.create_string_buffer(len(argument))
        values = (ctypes.c_void_p * 1)(ctypes.addressof(value))
        pointers = map(ctypes.c_void_p, (config.getPtr(), int(function), ctypes.addressof(values), 0))
        launch = functools.partial(self._launch_kernel, *pointers)

        def start(argument: bytes) -> None:
            value.raw = argument  # Launches take turns, and the driver has its own copy by the time that it returns.
            if status := launch():
                checked((driver.CUresult(status),))

        return Relocatable(start, argument, (config, values))

    def capture_graph(self, record: Callable[[], None]) -> Handle:
        checked(driver.cuStreamBeginCapture(self.stream, CAPTURE_MODE))
        try:
            record()
        finally:
            ended = driver.cuStreamEndCapture(self.stream)
        graph = checked(ended)
        try:
            return checked(driver.cuGraphInstantiate(graph, 0))
        finally:
            driver.cuGraphDestroy(graph)

    def captured_last(self) -> list[Handle]:
        _, _, _, nodes, *_, count = checked(driver.cuStreamGetCaptureInfo(self.stream))
        return [driver.CUgraphNode(int(node)) for node in nodes[:count]]

    def capture_after(self, nodes: Sequence[Handle]) -> None:
        replace = driver.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
        checked(driver.cuStreamUpdateCaptureDependencies(self.stream, list(nodes), *NO_EDGE_DATA, len(nodes), replace))

    def launch_graph(self, graph: Handle) -> None:
        checked(driver.cuGraphLaunch(graph, self.stream))

    def destroy_graph(self, graph: Handle) -> None:
        driver.cuGraphExecDestroy(graph)
