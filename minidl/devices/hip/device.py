"""The HIP device: AMD's Runtime, and the order in which its libraries and minidl's own kernels are tried."""

import platform
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from minidl.core.device import Buffer, Launch, OnHost, Step
from minidl.devices.gpu.attention.decoding import DecodingAttention
from minidl.devices.gpu.attention.solver import TiledAttention
from minidl.devices.gpu.convolution.depthwise import Depthwise
from minidl.devices.gpu.device import GpuDevice
from minidl.devices.gpu.indexing.cumulative import RunningTotals
from minidl.devices.gpu.indexing.overwrite import RowWriter
from minidl.devices.gpu.indexing.scatter import Scatters
from minidl.devices.gpu.indexing.sorting import RadixSorts, Sorts
from minidl.devices.gpu.kernel_cache import KernelCache
from minidl.devices.gpu.nests.column_sums import SummedColumns
from minidl.devices.gpu.nests.solver import Generated, SmallProducts
from minidl.devices.gpu.sum_of_squares import SumsOfSquares
from minidl.devices.hip import miopen_calls, rocblas
from minidl.devices.hip.miopen import Miopen, NaiveMiopen
from minidl.devices.hip.runtime import HipRuntime
from minidl.ir.dtypes import Array
from minidl.ir.spec import Spec
from minidl.tuning.solver import Solver

# The shared solvers that run here, best first. The others are made for NVIDIA's tensor cores or libraries.
OWN_SOLVERS = (
    Depthwise,
    DecodingAttention,
    TiledAttention,
    Scatters,
    RadixSorts,
    Sorts,
    RunningTotals,
    RowWriter,
    SumsOfSquares,
    SummedColumns,
)


def _driver() -> str:
    """Return the version of the kernel's driver. One that came with Linux has none of its own."""
    with suppress(OSError):
        return f"amdgpu {Path('/sys/module/amdgpu/version').read_text(encoding='ascii').strip()}"
    return f"amdgpu of Linux {platform.release()}"


class HipDevice(GpuDevice):
    precisions = ("fp32", "bf16", "fp16")

    def __init__(self, index: int) -> None:
        runtime = HipRuntime(index)
        convolutions, products = miopen_calls.Library(runtime), rocblas.Library(runtime)

        def solvers(kernels: KernelCache) -> list[Solver]:
            generated = Generated(kernels)
            own = [SmallProducts(kernels), rocblas.Rocblas(products), *(kind(kernels) for kind in OWN_SOLVERS)]
            for solver in (*own, generated):
                solver.engine = "hip"
            return [*own, Miopen(convolutions, generated), generated, NaiveMiopen(convolutions, generated)]

        versions = f"{_driver()}, HIP {runtime.version}, MIOpen {convolutions.version}, rocBLAS {products.version}"
        super().__init__(f"hip:{index}", runtime, versions, solvers)

    # These two may grow a pool, which only one thread at a time may do, and none during a capture.

    def pinned(self, nbytes: int) -> Array:
        with self.exclusive:
            return super().pinned(nbytes)

    def adopt(self, foreign: Any) -> tuple[Buffer, Spec]:
        with self.exclusive:
            return super().adopt(foreign)

    def time_each(self, launches: Sequence[Launch]) -> list[float]:
        """HIP cannot time events inside a graph, so each launch is a graph of its own, with the events between them."""
        with self.exclusive:
            graphs = {id(launch): launch for launch in launches}
            graphs = {key: OnHost(self.capture([Step(launch, (), ())])) for key, launch in graphs.items()}
            return super().time_each([graphs[id(launch)] for launch in launches])
