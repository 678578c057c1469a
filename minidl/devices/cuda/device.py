"""The CUDA device: CuPy's memory pool, one stream, and the GPU's solvers."""

from collections.abc import Sequence
from typing import Any

import cudnn
import cupy
import numpy as np
from cuda.bindings import driver

from minidl.core.device import Buffer, Launch, Step, strided
from minidl.core.device import device as find_device
from minidl.devices.base import SolverDevice, regular_spec
from minidl.devices.cuda import capture, nvrtc
from minidl.devices.cuda.cublas import Cublas
from minidl.devices.cuda.cudnn_plans import Cudnn, Naive, Planner
from minidl.devices.cuda.gpu import Gpu, checked, driver_version
from minidl.devices.gpu.depthwise import Depthwise
from minidl.devices.gpu.generated import Generated, SmallProducts
from minidl.devices.gpu.thin import Thin
from minidl.ir.dtypes import UINT8, Array, as_dtype
from minidl.ir.spec import Spec
from minidl.support.errors import DeviceMemoryError
from minidl.support.forks import Lock
from minidl.support.sizes import format_bytes

_NOTHING = Buffer(None, 0, 0, 0)
POOL_SLACK = 2**28  # bytes
AMPERE = (8, 0)  # the first compute capability with bf16 and TF32


class CudaDevice(SolverDevice):
    asynchronous = True
    alignment = 16  # what cuDNN and the generated kernels assume

    def __init__(self, index: int, capability: tuple[int, int]) -> None:
        self.gpu = gpu = Gpu(index, capability)
        # While one thread captures the stream, another's launch would join that graph. cuDNN's and cuBLAS's handles,
        # too, serve one thread at a time.
        self.exclusive = Lock()
        if capability < AMPERE:
            self.precisions = ("fp32", "fp16")
        # A pool of our own: all work on it goes through one stream, so freed memory can be reused at once.
        self._pool = cupy.cuda.MemoryPool(self._grow_pool)
        self._pool_bound = POOL_SLACK
        self._sending = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
        self._launched = checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING.value))
        hardware = (
            f"{gpu.name}, {gpu.architecture}, {gpu.multiprocessors} multiprocessors, {format_bytes(gpu.memory_bytes)}"
        )
        libraries = (
            f"driver for CUDA {'.'.join(map(str, driver_version()))}, cuDNN {cudnn.backend_version_string()} "
            f"(frontend {cudnn.__version__}), NVRTC {nvrtc.version()}, CuPy {cupy.__version__}"
        )
        planner = Planner(gpu)
        plans = Cudnn(planner)
        special = [SmallProducts(gpu), Cublas(gpu), Depthwise(gpu), Thin(gpu, plans)]
        super().__init__(f"cuda:{index}", hardware, libraries, [*special, plans, Generated(gpu), Naive(planner)])

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) or (isinstance(other, str) and other == "cuda" and find_device("cuda") is self)

    __hash__ = SolverDevice.__hash__

    def allocate(self, nbytes: int) -> Buffer:
        if not nbytes:
            return _NOTHING
        self.gpu.activate()
        try:
            with self.exclusive:  # Growing the pool may free blocks, which would spoil a capture.
                memory = self._pool.malloc(nbytes)
        except (cupy.cuda.memory.OutOfMemoryError, OverflowError):
            free = format_bytes(checked(driver.cuMemGetInfo())[0])
            raise DeviceMemoryError(
                f"{self} cannot allocate {format_bytes(nbytes)}, with {free} free. Use a smaller batch."
            ) from None
        return Buffer(memory, 0, nbytes, memory.ptr)

    def _grow_pool(self, nbytes: int) -> Any:
        """Ever-changing sizes leave blocks that nothing fits, so the pool keeps to twice the most ever in use."""
        self._pool_bound = max(self._pool_bound, 2 * (self._pool.used_bytes() + nbytes))
        if self._pool.total_bytes() > self._pool_bound:
            self._pool.free_all_blocks()
        return cupy.cuda.MemoryPointer(cupy.cuda.Memory(nbytes), 0)

    def write(self, buffer: Buffer, spec: Spec, array: Array) -> None:
        if not spec.nbytes:
            return
        self.gpu.activate()
        if not any(array.strides) and not any(array.flat[:1].tobytes()):  # one zero, repeated
            with self.exclusive:
                checked(driver.cuMemsetD8Async(buffer.address, 0, spec.nbytes, self.gpu.stream))
        else:
            # Our own pageable copy: the driver has staged it by the time it returns, whatever the caller does next.
            host = np.array(array.transpose(spec.order), spec.dtype, order="C")
            with self.exclusive:
                checked(driver.cuMemcpyHtoDAsync(buffer.address, host.ctypes.data, spec.nbytes, self.gpu.stream))

    def pinned(self, nbytes: int) -> Array:
        self.gpu.activate()
        return np.frombuffer(cupy.cuda.alloc_pinned_memory(nbytes), UINT8, nbytes)

    def send(self, buffer: Buffer, pinned: Array) -> None:
        self.gpu.activate()
        # The pool may have handed out memory that earlier launches still use, so the second stream waits for them.
        with self.exclusive:
            checked(driver.cuEventRecord(self._launched, self.gpu.stream))
            checked(driver.cuStreamWaitEvent(self._sending, self._launched, 0))
        checked(driver.cuMemcpyHtoDAsync(buffer.address, pinned.ctypes.data, pinned.nbytes, self._sending))

    def await_sent(self) -> None:
        self.gpu.activate()
        checked(driver.cuStreamSynchronize(self._sending))

    def read(self, buffer: Buffer, spec: Spec) -> Array:
        host = np.empty(spec.nbytes, UINT8)
        if spec.nbytes:
            self.gpu.activate()
            with self.exclusive:
                checked(driver.cuMemcpyDtoHAsync(host.ctypes.data, buffer.address, spec.nbytes, self.gpu.stream))
                self.gpu.synchronize()
        return np.asarray(strided(host, 0, spec), order="C")

    def copy(self, target: Buffer, source: Buffer) -> None:
        if source.nbytes:
            self.gpu.activate()
            with self.exclusive:
                checked(driver.cuMemcpyDtoDAsync(target.address, source.address, source.nbytes, self.gpu.stream))

    def view(self, buffer: Buffer, spec: Spec) -> Any:
        self.synchronize()  # whoever takes the array knows nothing of our stream
        if not spec.size:
            return cupy.empty(spec.shape, spec.dtype)
        strides = [stride * spec.dtype.itemsize for stride in spec.strides]
        return cupy.ndarray(spec.shape, spec.dtype, buffer.memory + buffer.offset, strides)

    def adopt(self, foreign: Any) -> tuple[Buffer, Spec]:
        self.gpu.activate()
        array = cupy.from_dlpack(foreign)
        spec = regular_spec(array, array.data.ptr, self.alignment)
        if spec is None:
            spec = Spec(array.shape, as_dtype(array.dtype))
            array = array.transpose(spec.order).copy()
        cupy.cuda.get_current_stream().synchronize()
        return Buffer(array.data, 0, spec.nbytes, array.data.ptr), spec

    def compile(self, sources: Sequence[str]) -> None:
        with self.exclusive:
            self.gpu.compile(sources)

    def synchronize(self) -> None:
        self.gpu.activate()
        with self.exclusive:
            self.gpu.synchronize()

    def capture(self, steps: Sequence[Step]) -> Launch:
        with self.exclusive:
            return capture.capture_steps(self.gpu, steps)

    def time_each(self, launches: Sequence[Launch]) -> list[float]:
        with self.exclusive:
            return capture.time_each(self.gpu, launches)
