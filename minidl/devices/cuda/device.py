"""The CUDA device: NVIDIA's Runtime, and the order in which its libraries and minidl's own kernels are tried."""

import cudnn
import cupy

from minidl.devices.cuda.conditions import CudaConditions, has_conditions
from minidl.devices.cuda.cublas import Cublas
from minidl.devices.cuda.cudnn_attention import CudnnAttention
from minidl.devices.cuda.cudnn_plans import Cudnn, Naive, Planner
from minidl.devices.cuda.hopper.attention import ShortAttention
from minidl.devices.cuda.hopper.convolution import HopperConvolutionNests
from minidl.devices.cuda.hopper.filter_gradient import HopperFilterGradient
from minidl.devices.cuda.hopper.products import HopperProducts
from minidl.devices.cuda.recurrent import PersistentSteps
from minidl.devices.cuda.runtime import CudaRuntime, driver_version
from minidl.devices.gpu.attention.decoding import DecodingAttention
from minidl.devices.gpu.attention.flash import FlashAttention
from minidl.devices.gpu.attention.solver import TiledAttention
from minidl.devices.gpu.control import CapturedControlFlow
from minidl.devices.gpu.convolution.depthwise import Depthwise
from minidl.devices.gpu.convolution.depthwise_nests import DepthwiseNests
from minidl.devices.gpu.convolution.direct import DirectConvolutions
from minidl.devices.gpu.convolution.few_channels import FewChannels
from minidl.devices.gpu.convolution.repacked import Repacked
from minidl.devices.gpu.convolution.stem import Stem
from minidl.devices.gpu.convolution.subpixel import Subpixel
from minidl.devices.gpu.convolution.unfolded import Unfolded
from minidl.devices.gpu.device import GpuDevice
from minidl.devices.gpu.indexing.cumulative import RunningTotals
from minidl.devices.gpu.indexing.overwrite import RowWriter
from minidl.devices.gpu.indexing.scatter import Scatters
from minidl.devices.gpu.indexing.sorting import RadixSorts, Sorts
from minidl.devices.gpu.kernel_cache import KernelCache
from minidl.devices.gpu.nests.column_sums import SummedColumns
from minidl.devices.gpu.nests.products import ProductNests
from minidl.devices.gpu.nests.solver import Generated, SmallProducts
from minidl.devices.gpu.sum_of_squares import SumsOfSquares
from minidl.devices.gpu.used_lines import UsedLineCopies
from minidl.tuning.solver import Solver

AMPERE = (8, 0)  # the first compute capability with bf16 and TF32


def _solvers(kernels: KernelCache) -> list[Solver]:
    planner = Planner(kernels)
    plans = Cudnn(planner)
    products, generated = Cublas(kernels), Generated(kernels)
    special = [SmallProducts(kernels), products, HopperProducts(kernels), HopperFilterGradient(kernels)]
    special += [Depthwise(kernels), Stem(kernels), FewChannels(kernels), Repacked(kernels, plans)]
    special += [Subpixel(kernels, plans)]
    attention = [DecodingAttention(kernels), ShortAttention(kernels), CudnnAttention(planner)]
    attention += [FlashAttention(kernels), TiledAttention(kernels)]
    return [
        *special,
        *attention,
        PersistentSteps(kernels, products, generated),
        Scatters(kernels),
        RadixSorts(kernels),
        Sorts(kernels),
        RunningTotals(kernels),
        RowWriter(kernels),
        SumsOfSquares(kernels),
        UsedLineCopies(kernels),
        SummedColumns(kernels),
        DirectConvolutions(kernels),
        plans,
        Unfolded(kernels, products),
        ProductNests(kernels),
        DepthwiseNests(kernels),
        HopperConvolutionNests(kernels),
        generated,
        Naive(planner),
    ]


class CudaDevice(GpuDevice):
    def __init__(self, index: int, capability: tuple[int, int]) -> None:
        runtime = CudaRuntime(index, capability)
        if capability < AMPERE:
            self.precisions = ("fp32", "fp16")
        libraries = (
            f"driver for CUDA {'.'.join(map(str, driver_version()))}, cuDNN {cudnn.backend_version_string()} "
            f"(frontend {cudnn.__version__}), NVRTC {runtime.compiler.version}, CuPy {cupy.__version__}"
        )
        super().__init__(f"cuda:{index}", runtime, libraries, _solvers)
        if has_conditions():
            self.control = CapturedControlFlow(self, self.kernels, CudaConditions(runtime))
