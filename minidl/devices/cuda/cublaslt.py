"""cuBLASLt's matrix product, called through ctypes. CuPy's own calls refuse to be captured in a graph.

Matrices here are column-major, as the library has them. The numbers are those of its header, cublasLt.h.
"""

import ctypes
import weakref
from ctypes import byref, c_int32, c_int64, c_size_t, c_uint16, c_uint64, c_void_p
from typing import Any, NamedTuple

from minidl.core.device import Launch
from minidl.core.relocation import Relocatable, as_words, from_words
from minidl.devices.cuda.libraries import broken, shared_library
from minidl.devices.gpu.runtime import Runtime
from minidl.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType, widened
from minidl.support.errors import DeviceError, DeviceMemoryError

_NOT_INITIALISED, _OUT_OF_MEMORY, _INVALID_VALUE, _NOT_SUPPORTED = 1, 3, 7, 15
_DATA_TYPES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2, BFLOAT16: 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77
_TRANSPOSE_A, _TRANSPOSE_B, _EPILOGUE, _BIAS_POINTER, _BIAS_TYPE = 3, 4, 7, 8, 26  # A product's attributes.
_STACK_COUNT, _STACK_STRIDE, _STACK_MODE = 5, 6, 8  # A matrix's attributes.
_MOST_WORKSPACE, _REDUCTION_SCHEMES, _ALIGNMENTS = 1, 3, (5, 6, 7, 8)  # A preference's attributes.
_SPLITS_SUMMED_IN_COMPUTE_TYPE, _ANY_SPLITS = 2, 7
_ALGORITHM_SETTINGS: tuple[Any, ...] = (*(c_int32,) * 7, c_uint16, c_uint16)  # Each attribute's type.
_RELU, _BIAS = 2, 4
ALIGNMENT = 16  # Every buffer starts at a multiple of this many bytes.


class Operand(NamedTuple):
    """How a stack of matrices lies in memory."""

    transposed: bool
    leading: int  # The distance from one stored column to the next, in elements.
    stack_stride: int
    alignment: int = ALIGNMENT  # Every matrix starts at a multiple of this many bytes.


class Product(NamedTuple):
    """`d = relu(a @ b + addend + bias)`, for a stack. The addend lies as `d` does, and the bias is a column."""

    dtype: DType
    tf32: bool
    sizes: tuple[int, int, int]  # The rows, the inner length and the columns.
    operands: tuple[Operand, Operand, Operand]  # These are `a`, `b` and `d`.
    matrices: int = 1
    listed: bool = False  # Whether each operand is given as an array of its matrices' addresses.
    bias: DType | None = None
    addend: bool = False
    relu: bool = False
    wide: bool = False  # Whether `d` has 32 bits, though the operands have 16.


class Algorithm(ctypes.Structure):
    """One of the heuristic's answers, cublasLtMatmulHeuristicResult_t."""

    _fields_ = (
        ("words", c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("status", c_int32),
        ("waves", ctypes.c_float),
        ("reserved", c_int32 * 4),
    )


def _check(status: int) -> None:
    if status == _OUT_OF_MEMORY:
        raise DeviceMemoryError("cuBLAS is out of memory. Use a smaller batch.")
    if status == _NOT_INITIALISED:
        raise broken("cuBLAS", RuntimeError("CUBLAS_STATUS_NOT_INITIALIZED"))
    if status:
        raise DeviceError(f"cuBLAS reported status {status}.")


class Library:
    """The library, with a handle on one GPU."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.calls, self.handle = runtime, shared_library("cublasLt")[0], c_void_p()
        runtime.activate()
        _check(self.calls.cublasLtCreate(byref(self.handle)))

    def settings_of(self, algorithm: Algorithm) -> tuple[int, ...]:
        """Return the numbers that identify an algorithm, such as those of its kernel, its tile and its splits."""
        settings = []
        for attribute, kind in enumerate(_ALGORITHM_SETTINGS):
            value, read = kind(), self.calls.cublasLtMatmulAlgoConfigGetAttribute
            _check(read(byref(algorithm), attribute, byref(value), c_size_t(ctypes.sizeof(value)), byref(c_size_t())))
            settings.append(int(value.value))
        return tuple(settings)


class _Descriptor:
    """One of the library's opaque objects, whose kind is "MatmulDesc", "MatrixLayout" or "MatmulPreference"."""

    def __init__(self, library: Library, kind: str, *arguments: Any) -> None:
        self.handle, self._set = c_void_p(), getattr(library.calls, f"cublasLt{kind}SetAttribute")
        _check(getattr(library.calls, f"cublasLt{kind}Create")(byref(self.handle), *arguments))
        weakref.finalize(self, getattr(library.calls, f"cublasLt{kind}Destroy"), self.handle).atexit = False

    def set(self, attribute: int, value: Any) -> int:
        """Set an attribute to a ctypes value, and return the status."""
        return int(self._set(self.handle, attribute, byref(value), c_size_t(ctypes.sizeof(value))))


class Described:
    """A product as the library's descriptors."""

    def __init__(self, library: Library, product: Product) -> None:
        self.library, self.product, self.supported = library, product, True
        compute = _COMPUTE_64F if product.dtype == FLOAT64 else _COMPUTE_TF32 if product.tf32 else _COMPUTE_32F
        self.operation = _Descriptor(library, "MatmulDesc", compute, _DATA_TYPES[widened(product.dtype)])
        (rows, inner, columns), (a, b, d) = product.sizes, product.operands
        attributes: dict[int, Any] = {_TRANSPOSE_A: c_int32(a.transposed), _TRANSPOSE_B: c_int32(b.transposed)}
        if epilogue := _RELU * product.relu + _BIAS * (product.bias is not None):
            attributes[_EPILOGUE] = c_int32(epilogue)
        if product.bias is not None:
            attributes |= {_BIAS_POINTER: c_void_p(ALIGNMENT), _BIAS_TYPE: c_int32(_DATA_TYPES[product.bias])}
        for attribute, value in attributes.items():
            _check(self.operation.set(attribute, value))
        result = self._layout(d, rows, columns, product.wide)
        self.layouts = self._layout(a, rows, inner), self._layout(b, inner, columns), result

    def _layout(self, operand: Operand, rows: int, columns: int, wide: bool = False) -> _Descriptor:
        stored = map(c_uint64, (columns, rows) if operand.transposed else (rows, columns))
        data_type = _DATA_TYPES[widened(self.product.dtype) if wide else self.product.dtype]
        layout = _Descriptor(self.library, "MatrixLayout", data_type, *stored, c_int64(operand.leading))
        _check(layout.set(_STACK_COUNT, c_int32(self.product.matrices)))
        if self.product.listed:
            self.supported &= not layout.set(_STACK_MODE, c_int32(1))  # Releases before 12.9 have no such mode.
        elif self.product.matrices > 1:
            _check(layout.set(_STACK_STRIDE, c_int64(operand.stack_stride)))
        return layout

    def algorithms(self, most_workspace: int, count: int) -> list[Algorithm]:
        """Return up to `count` algorithms, the likely fastest first. None of them adds partial sums in 16 bits."""
        if not self.supported:
            return []
        library, (a, b, d) = self.library, self.product.operands
        preference = _Descriptor(library, "MatmulPreference")
        schemes = _ANY_SPLITS if self.product.dtype == widened(self.product.dtype) else _SPLITS_SUMMED_IN_COMPUTE_TYPE
        _check(preference.set(_MOST_WORKSPACE, c_uint64(most_workspace)))
        _check(preference.set(_REDUCTION_SCHEMES, c_int32(schemes)))
        for attribute, operand in zip(_ALIGNMENTS, (a, b, d, d), strict=True):
            _check(preference.set(attribute, c_int32(operand.alignment)))
        answers, found = (Algorithm * count)(), c_int32()
        descriptors = (each.handle for each in (self.operation, *self.layouts, self.layouts[2], preference))
        library.runtime.activate()
        status = library.calls.cublasLtMatmulAlgoGetHeuristic(
            library.handle, *descriptors, count, answers, byref(found)
        )
        if status in (_NOT_SUPPORTED, _INVALID_VALUE):
            return []
        _check(status)
        return [answer for answer in answers[: found.value] if not answer.status]

    def launch(
        self, algorithm: Algorithm, a: int, b: int, addend: int, d: int, workspace: int, bias: int = 0
    ) -> Launch:
        """Return a launch on these addresses."""
        library, scalar = self.library, ctypes.c_double if self.product.dtype == FLOAT64 else ctypes.c_float
        first, second, result = (layout.handle for layout in self.layouts)
        at_a, at_b, at_addend, at_d, at_workspace, at_bias = (c_void_p() for _ in range(6))
        arguments = (
            *(library.handle, self.operation.handle),
            *(byref(scalar(1)), at_a, first, at_b, second),
            *(byref(scalar(self.product.addend)), at_addend, result, at_d, result),
            *(byref(algorithm), at_workspace, c_size_t(algorithm.workspace_bytes)),
            c_void_p(int(library.runtime.stream)),
        )

        def start(argument: bytes) -> None:
            at_a.value, at_b.value, at_addend.value, at_d.value, at_workspace.value, bias = from_words(argument)
            if bias:
                at_bias.value = bias
                _check(self.operation.set(_BIAS_POINTER, at_bias))
            library.runtime.activate()
            _check(library.calls.cublasLtMatmul(*arguments))

        return Relocatable(start, as_words([a, b, addend, d, workspace, bias]))
