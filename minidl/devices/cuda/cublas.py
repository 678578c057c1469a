"""Exact float32 and float64 products through cuBLAS, since cuDNN's matrix product always rounds float32 to TF32.

A plain 1×1 convolution of channels-last images is such a product too. CuPy's own calls refuse to be captured in a
graph, so the library is called through ctypes.
"""

import ctypes
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from minidl.core.device import Buffer, Launch
from minidl.devices.cuda.libraries import broken, shared_library
from minidl.devices.gpu.generated import SMALL_PRODUCT, size_refusal
from minidl.devices.gpu.runtime import Runtime
from minidl.ir.dtypes import FLOAT32, FLOAT64
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.ops.convolution import ConvBackwardData, ConvBackwardFilter, ConvForward, Convolve, Geometry
from minidl.ops.products import Matmul
from minidl.support.errors import DeviceError, DeviceMemoryError
from minidl.tuning.solver import Candidate, Context, Solver

WORKSPACES = (2**25, 2**20, 2**14)  # from what NVIDIA advises for Hopper to the least; more lets it split a long sum
_NOT_INITIALISED, _OUT_OF_MEMORY = 1, 3


def _product(problem: Problem) -> tuple[Matmul, Spec, Spec]:
    """A filter's gradient has the problem's inputs the other way round."""
    op, dtype = problem.op, problem.inputs[0].dtype
    if isinstance(op, Matmul):
        return op, problem.inputs[0], problem.inputs[1]
    assert isinstance(op, Convolve)
    x, w, y = (Spec((math.prod(shape) // shape[1], shape[1]), dtype) for shape in op.shapes(*problem.inputs))
    if isinstance(op, ConvBackwardFilter):
        return Matmul(transpose_a=True), y, x
    return (Matmul(), y, w) if isinstance(op, ConvBackwardData) else (Matmul(transpose_b=True), x, w)


def _is_pointwise(op: Convolve, inputs: Sequence[Spec]) -> bool:
    plain = op.geometry == Geometry.plain(op.geometry.rank) and math.prod(op.shapes(*inputs)[1][2:]) == 1
    return plain and all(spec == Spec.channels_last(spec.shape, spec.dtype) for spec in inputs)


def _checked(status: int) -> None:
    if status == _OUT_OF_MEMORY:
        raise DeviceMemoryError("cuBLAS is out of memory. Use a smaller batch.")
    if status == _NOT_INITIALISED:
        raise broken("cuBLAS", RuntimeError("CUBLAS_STATUS_NOT_INITIALIZED"))
    if status:
        raise DeviceError(f"cuBLAS reported status {status}.")


class Cublas(Solver):
    engine = "cuda"
    ops = (Matmul, ConvForward, ConvBackwardData, ConvBackwardFilter)
    sliceable = False

    def __init__(self, gpu: Runtime) -> None:
        self._gpu = gpu

    @functools.cached_property
    def _opened(self) -> tuple[Any, ctypes.c_void_p]:
        """The library and a handle, which a step in 16 bits never pays for."""
        library, handle = shared_library("cublas")[0], ctypes.c_void_p()
        self._gpu.activate()
        _checked(library.cublasCreate_v2(ctypes.byref(handle)))
        _checked(library.cublasSetStream_v2(handle, ctypes.c_void_p(int(self._gpu.stream))))
        return library, handle

    def suits(self, problem: Problem, context: Context) -> bool:
        op, dtype = problem.op, problem.inputs[0].dtype
        exact = dtype == FLOAT64 or (dtype == FLOAT32 and context.precision != "tf32")
        if not exact or type(op) not in self.ops or not all(spec.size for spec in problem.inputs):
            return False
        if isinstance(op, Convolve):
            return _is_pointwise(op, problem.inputs) and op.operations(*problem.inputs) > 2 * SMALL_PRODUCT
        return True

    def refusal(self, problem: Problem, context: Context) -> str | None:
        return size_refusal(problem)

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        return (Candidate("cuBLAS gemm", nbytes, nbytes) for nbytes in WORKSPACES)

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        (library, handle), (op, a, b) = self._opened, _product(problem)
        first, second = reversed(inputs) if isinstance(problem.op, ConvBackwardFilter) else inputs
        rows, inner, columns = op.sizes(a, b)
        gemm = library.cublasSgemmStridedBatched if a.dtype == FLOAT32 else library.cublasDgemmStridedBatched
        one, zero = (ctypes.byref((ctypes.c_float if a.dtype == FLOAT32 else ctypes.c_double)(n)) for n in (1, 0))

        def matrices(buffer: Buffer, height: int, width: int) -> tuple[Any, ...]:
            return ctypes.c_void_p(buffer.address), width, ctypes.c_longlong(height * width)

        # cuBLAS reads by columns, so it is asked for the transposed product.
        sizes = op.transpose_b, op.transpose_a, columns, rows, inner
        operands = *matrices(second, *b.shape[-2:]), *matrices(first, *a.shape[-2:])
        arguments = handle, *sizes, one, *operands, zero, *matrices(outputs[0], rows, columns), math.prod(a.shape[:-2])
        scratch = handle, ctypes.c_void_p(workspace.address), ctypes.c_size_t(candidate.workspace_bytes)

        def launch() -> None:
            self._gpu.activate()
            _checked(library.cublasSetWorkspace_v2(*scratch))
            _checked(gemm(*arguments))

        return launch
