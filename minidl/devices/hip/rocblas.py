"""Matrix products through rocBLAS. It has no epilogues, so a bias or an activation is left to the next kernel."""

import ctypes
import functools
import weakref
from collections.abc import Iterator, Sequence
from ctypes import POINTER, byref, c_int, c_int64, c_size_t, c_void_p
from typing import Any

from minidl.codegen.matrices import Steps, WideMatmul, gemm_of, is_gemm
from minidl.core.device import Buffer, Launch, in_order
from minidl.core.relocation import Relocatable, as_words, from_words
from minidl.devices.gpu.blas import call_offsets, leading_dimension, split_stack
from minidl.devices.gpu.nests.solver import SMALL_PRODUCT
from minidl.devices.gpu.runtime import Runtime
from minidl.devices.gpu.solver import size_refusal
from minidl.devices.hip import libraries
from minidl.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, widened
from minidl.ir.operation import Problem
from minidl.ops.convolution import Convolve
from minidl.ops.products import Matmul
from minidl.support.errors import DeviceMemoryError
from minidl.tuning.solver import Candidate, Context, Solver

MOST_MATRICES = 2**15  # of one call. Some GPUs refuse 2¹⁶.
REMEMBERED_ANSWERS = 4096
# These are as rocblas-types.h has them.
_DATA_TYPES = {FLOAT16: 150, FLOAT32: 151, FLOAT64: 152, BFLOAT16: 168}
_PLAIN, _TRANSPOSED, _NO_ATOMICS, _MEMORY_ERROR = 111, 112, 0, 5
_SUCCESSES = (0, 7, 9, 10)  # The others say that more workspace would be faster, and answer a query for its size.

_MATRIX = (c_void_p, c_int, c_int, c_int64)  # An address, a type, a leading dimension and the stride of the stack.
_SIGNATURES: dict[str, Sequence[Any]] = {
    "get_version_string": [ctypes.c_char_p, c_size_t],
    "create_handle": [POINTER(c_void_p)],
    "destroy_handle": [c_void_p],
    "set_stream": [c_void_p, c_void_p],
    "set_atomics_mode": [c_void_p, c_int],
    "set_workspace": [c_void_p, c_void_p, c_size_t],
    "start_device_memory_size_query": [c_void_p],
    "stop_device_memory_size_query": [c_void_p, POINTER(c_size_t)],
    "gemm_strided_batched_ex": [c_void_p, *[c_int] * 5, c_void_p, *_MATRIX * 2, c_void_p, *_MATRIX * 2, *[c_int] * 5],
}


class Library:
    """rocBLAS, with its handle on one GPU's stream."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.handle, version = runtime, c_void_p(), ctypes.create_string_buffer(256)
        self._functions = libraries.load("rocblas", {f"rocblas_{name}": types for name, types in _SIGNATURES.items()})
        self._call("get_version_string", version, len(version))
        self.version = version.value.decode()
        runtime.activate()
        self._call("create_handle", byref(self.handle))
        weakref.finalize(self, self._functions["rocblas_destroy_handle"], self.handle).atexit = False
        self.call("set_stream", int(runtime.stream))
        self.call("set_atomics_mode", _NO_ATOMICS)
        # With no workspace at all rocBLAS would allocate its own, past any limit. It rounds one byte down to nothing.
        self._token = runtime.allocate(1)
        self.give_workspace(0, 0)

    def _call(self, name: str, *arguments: Any) -> None:
        status = self._functions[f"rocblas_{name}"](*arguments)
        if status == _MEMORY_ERROR:
            raise DeviceMemoryError("rocBLAS ran out of the GPU's memory. Use a smaller batch.")
        if status not in _SUCCESSES:
            raise libraries.broken("rocBLAS", RuntimeError(f"rocblas_{name} gave status {status}"))

    def call(self, name: str, *arguments: Any) -> None:
        """Call a function whose first argument is the handle."""
        self._call(name, self.handle, *arguments)

    def give_workspace(self, address: int, nbytes: int) -> None:
        if self._token is None:
            raise DeviceMemoryError("the GPU has no free memory. Stop other programs that use it.")
        self.call("set_workspace", address if nbytes else self._token.address, nbytes or 1)


class _Call:
    """One call's arguments, but for addresses. rocBLAS reads by columns, so it computes the transpose, `b` first."""

    def __init__(self, library: Library, problem: Problem, matrices: int) -> None:
        gemm, dtype, result = gemm_of(problem), problem.inputs[0].dtype, problem.outputs[0].dtype
        rows, inner, columns, strides = gemm.rows, gemm.inner, gemm.columns, split_stack(gemm)[0].strides

        def matrix(position: int, steps: Steps, rows: int, columns: int) -> tuple[int, ...]:
            data_type = _DATA_TYPES[result if position == 2 else dtype]
            return data_type, leading_dimension(steps, rows, columns), strides[position]

        self._library, scalar = library, ctypes.c_double if dtype == FLOAT64 else ctypes.c_float
        self._a, self._b = matrix(0, gemm.a, rows, inner), matrix(1, gemm.b, inner, columns)
        self._y, self._one, self._zero = matrix(2, gemm.y, rows, columns), byref(scalar(1)), byref(scalar(0))
        forms = (_PLAIN if steps.across == 1 else _TRANSPOSED for steps in (gemm.b, gemm.a))
        self._first, self._last = (*forms, columns, rows, inner), (matrices, _DATA_TYPES[widened(dtype)], 0, 0, 0)

    def __call__(self, a: int, b: int, y: int) -> None:
        operands = (self._one, b, *self._b, a, *self._a, self._zero, y, *self._y, y, *self._y)
        self._library.call("gemm_strided_batched_ex", *self._first, *operands, *self._last)


class Rocblas(Solver):
    """Runs products, and large 1×1 convolutions in float32 and float64. Workspace lets it split long sums."""

    engine = "hip"
    ops = (Matmul, WideMatmul, Convolve)
    sliceable = False

    def __init__(self, library: Library) -> None:
        self._library = library
        self._wanted_bytes = functools.lru_cache(REMEMBERED_ANSWERS)(self._ask_for_workspace)

    def suits(self, problem: Problem, context: Context) -> bool:
        if not isinstance(problem.op, Convolve):
            return True
        is_large = problem.operations > 2 * SMALL_PRODUCT
        return context.is_exact(problem.inputs[0].dtype) and is_gemm(problem) and is_large

    def refusal(self, problem: Problem, context: Context) -> str | None:
        return size_refusal(problem)

    def _ask_for_workspace(self, problem: Problem) -> int:
        library, size = self._library, c_size_t()
        call = _Call(library, problem, min(split_stack(gemm_of(problem))[0].size, MOST_MATRICES))
        library.runtime.activate()
        library.call("start_device_memory_size_query")
        try:
            call(256, 256, 256)  # A query follows no address.
        finally:
            library.call("stop_device_memory_size_query", byref(size))
        return size.value

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        if wanted := self._wanted_bytes(problem):
            yield Candidate("rocBLAS gemm, split", wanted)
        yield Candidate("rocBLAS gemm")

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        gemm, itemsize, library = gemm_of(problem), problem.inputs[0].dtype.itemsize, self._library
        (size, strides), operands = split_stack(gemm)[0], (inputs[gemm.swapped], inputs[not gemm.swapped], outputs[0])

        def start(call: _Call, argument: bytes) -> None:
            a, b, y, scratch = from_words(argument)
            library.give_workspace(scratch, candidate.workspace_bytes)
            call(a, b, y)

        launches = []
        for first in range(0, size, MOST_MATRICES):
            run = functools.partial(start, _Call(library, problem, min(size - first, MOST_MATRICES)))
            starts = [each.address + first * stride * itemsize for each, stride in zip(operands, strides, strict=True)]
            for offsets in call_offsets(gemm, itemsize):
                addresses = [address + offset for address, offset in zip(starts, offsets, strict=True)]
                launches.append(Relocatable(run, as_words([*addresses, workspace.address])))
        return in_order(launches)
