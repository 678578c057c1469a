"""The Runtime of AMD's GPUs, through hip-python."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from rocm.bindings import hip

from minidl.core.device import Buffer, strided
from minidl.core.relocation import Relocatable
from minidl.devices.base import shared_spec
from minidl.devices.gpu.runtime import Handle, Runtime
from minidl.devices.hip import dlpack
from minidl.devices.hip.hiprtc import Hiprtc, amd_target
from minidl.devices.hip.pool import Pool
from minidl.ir.dtypes import UINT8, Array, as_dtype
from minidl.ir.spec import Spec
from minidl.support.errors import DeviceError, DeviceMemoryError
from minidl.support.sizes import format_bytes, round_up

MOST_GRID_THREADS = 2**32 - 1  # along the first axis
OUT_OF_MEMORY = "the GPU is out of memory. Use a smaller batch, or stop other programs that use it."


def checked(result: tuple[Any, ...]) -> Any:
    """Return a call's results without its status, or raise the error that the status stands for."""
    if result[0]:
        hip.hipGetLastError()  # This clears it. The libraries would otherwise take it for an error of their own.
        if result[0] == hip.hipError_t.hipErrorOutOfMemory:
            raise DeviceMemoryError(OUT_OF_MEMORY)
        raise DeviceError(f"the HIP runtime reported {result[0].name}.")
    return result[1] if len(result) == 2 else result[1:]


def hip_version() -> tuple[int, int, int]:
    number = checked(hip.hipRuntimeGetVersion())
    return number // 10**7, number // 10**5 % 100, number % 10**5


def architecture_of(index: int) -> str:
    """Return a GPU's architecture with the features that its code must match, such as "gfx90a:sramecc+:xnack-"."""
    return str(checked(hip.hipGetDeviceProperties(index)).gcnArchName)


class HipRuntime(Runtime):
    uuid = bytes(16)  # Ranks sum through MPI where their GPUs have no identity, and there is no NCCL for these.

    def __init__(self, index: int) -> None:
        self.index, properties = index, checked(hip.hipGetDeviceProperties(index))
        target = amd_target(properties.gcnArchName, properties.multiProcessorCount)
        if properties.warpSize != target.warp_width:
            raise DeviceError(f"hip:{index} has wavefronts of {properties.warpSize}, not {target.warp_width}.")
        self.version = ".".join(map(str, hip_version()))
        self.compiler, self.name, self.memory_bytes = (
            Hiprtc(target, self.version),
            properties.name,
            properties.totalGlobalMem,
        )
        self.activate()
        self.stream, self.before_freeing = self.new_stream(), lambda: None
        # All work goes through one stream, so freed memory can be reused at once.
        self._pool = Pool(functools.partial(self._obtain, hip.hipMalloc), functools.partial(self._release, hip.hipFree))
        allocate_pinned = functools.partial(self._obtain, lambda nbytes: hip.hipHostMalloc(nbytes, 0))
        self._pinned = Pool(allocate_pinned, functools.partial(self._release, hip.hipHostFree))
        # Modules and graphs may still be running when they are dropped, so they wait for the next synchronisation.
        self._retired: list[Callable[[], object]] = []

    def activate(self) -> None:
        checked(hip.hipSetDevice(self.index))

    def _obtain(self, allocate: Callable[[int], tuple[Any, ...]], nbytes: int) -> int | None:
        self.activate()
        try:
            return int(checked(allocate(nbytes)))
        except (DeviceMemoryError, OverflowError):
            return None

    def _release(self, free: Callable[[int], tuple[Any, ...]], address: int) -> None:
        self.before_freeing()
        checked(free(address))  # It waits for every stream.

    def allocate(self, nbytes: int) -> Buffer | None:
        block = self._pool.take(nbytes)
        return None if block is None else Buffer(block, 0, nbytes, block.address)

    def trim_pool(self) -> None:
        self._pool.trim()
        self._pinned.trim()

    def free_bytes(self) -> int:
        return int(checked(hip.hipMemGetInfo())[0])

    def allocate_pinned(self, nbytes: int) -> Array:
        block = self._pinned.take(max(nbytes, 1))
        if block is None:
            raise DeviceMemoryError(f"the host cannot pin {format_bytes(nbytes)} for the GPU. Use a smaller batch.")
        return np.asarray(dlpack.Addressed(block.address, nbytes, block))

    def clear(self, address: int, nbytes: int) -> None:
        checked(hip.hipMemsetAsync(address, 0, nbytes, self.stream))

    def upload(self, address: int, host: Array, stream: Handle) -> None:
        checked(hip.hipMemcpyHtoDAsync(address, host.ctypes.data, host.nbytes, stream))

    def download(self, host: Array, address: int) -> None:
        checked(hip.hipMemcpyDtoHAsync(host.ctypes.data, address, host.nbytes, self.stream))

    def copy(self, target: int, source: int, nbytes: int) -> None:
        checked(hip.hipMemcpyDtoDAsync(target, source, nbytes, self.stream))

    def export_array(self, buffer: Buffer, spec: Spec) -> Any:
        memory = dlpack.Addressed(buffer.address, spec.nbytes, buffer.memory)
        array = strided(np.asarray(memory), 0, spec) if spec.size else np.empty(spec.shape, spec.dtype)
        return dlpack.Exported(array, self.index)

    def import_array(self, foreign: Any, alignment: int) -> tuple[Buffer, Spec]:
        array = dlpack.imported(foreign, int(self.stream))
        checked(hip.hipStreamSynchronize(self.stream))
        if not array.size:
            return Buffer(None, 0, 0, 0), Spec(array.shape, as_dtype(array.dtype))
        if spec := shared_spec(array, array.ctypes.data, alignment):
            return Buffer(array, 0, spec.nbytes, array.ctypes.data), spec
        first, end = byte_bounds(array)
        span, spec = np.empty(end - first, UINT8), Spec(array.shape, as_dtype(array.dtype))
        self.download(span, first)
        self.synchronize()
        values = np.ndarray(array.shape, array.dtype, span, array.ctypes.data - first, array.strides)
        if (buffer := self.allocate(spec.nbytes)) is None:
            raise DeviceMemoryError(OUT_OF_MEMORY)
        self.upload(buffer.address, np.ascontiguousarray(values), self.stream)
        return buffer, spec

    def new_stream(self) -> Handle:
        return checked(hip.hipStreamCreateWithFlags(hip.hipStreamNonBlocking))

    def synchronize(self, stream: Handle = None) -> None:
        finished = len(self._retired) if stream is None else 0
        checked(hip.hipStreamSynchronize(self.stream if stream is None else stream))
        for _ in range(finished):
            self._retired.pop(0)()

    def new_event(self, timed: bool) -> Handle:
        return checked(hip.hipEventCreateWithFlags(0 if timed else hip.hipEventDisableTiming))

    def record_event(self, event: Handle, capturing: bool = False) -> None:
        assert not capturing, "HIP cannot time an event inside a graph"
        checked(hip.hipEventRecord(event, self.stream))

    def wait_for_event(self, stream: Handle, event: Handle) -> None:
        checked(hip.hipStreamWaitEvent(stream, event, 0))

    def seconds_between(self, first: Handle, second: Handle) -> float:
        return float(checked(hip.hipEventElapsedTime(first, second))) / 1000

    def destroy_event(self, event: Handle) -> None:
        hip.hipEventDestroy(event)

    def load_module(self, binary: bytes) -> Handle:
        return checked(hip.hipModuleLoadData(binary)), binary  # The runtime keeps a pointer into the binary.

    def unload_module(self, module: Handle) -> None:
        self._retired.append(lambda: hip.hipModuleUnload(module[0]))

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
        if grid[0] * threads > MOST_GRID_THREADS:
            raise DeviceError("a kernel on an AMD GPU must have fewer than 2³² threads. Use a smaller batch.")
        function = checked(hip.hipModuleGetFunction(module[0], name.encode()))
        value = ctypes.create_string_buffer(round_up(len(argument), 16))  # The runtime copies the padding at its end.
        values = (ctypes.c_void_p * 1)(ctypes.addressof(value))
        configuration = (function, *grid, 1, threads, 1, 1, shared_bytes, self.stream, ctypes.addressof(values), None)

        def start(argument: bytes) -> None:
            value.raw = argument  # Launches take turns, and the runtime has its own copy by the time that it returns.
            checked(hip.hipModuleLaunchKernel(*configuration))

        return Relocatable(start, argument, values)

    def capture_graph(self, record: Callable[[], None]) -> Handle:
        checked(hip.hipStreamBeginCapture(self.stream, hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed))
        try:
            record()
        finally:
            status, graph = hip.hipStreamEndCapture(self.stream)
            if not status:
                self._retired.append(functools.partial(hip.hipGraphDestroy, graph))
        return checked(hip.hipGraphInstantiateWithFlags(checked((status, graph)), 0))

    # A graph is one chain, in the order of its steps. Whether branches would gain anything has yet to be measured.

    def captured_last(self) -> list[Handle]:
        return []

    def capture_after(self, nodes: Sequence[Handle]) -> None:
        pass

    def launch_graph(self, graph: Handle) -> None:
        checked(hip.hipGraphLaunch(graph, self.stream))

    def destroy_graph(self, graph: Handle) -> None:
        self._retired.append(functools.partial(hip.hipGraphExecDestroy, graph))
