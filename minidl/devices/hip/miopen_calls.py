"""The calls of MIOpen's immediate mode, as miopen.h declares them. AMD's bindings do not cover this library."""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import POINTER, byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from minidl.core.device import Launch
from minidl.core.relocation import Relocatable, as_words, from_words
from minidl.devices.gpu.runtime import Runtime
from minidl.devices.hip import libraries
from minidl.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from minidl.ir.layout import channels_last, dense_strides
from minidl.ir.operation import Problem
from minidl.ir.spec import Shape
from minidl.ops.convolution import Convolve
from minidl.support.errors import DeviceError, DeviceMemoryError

DATA_TYPES = {FLOAT16: 0, FLOAT32: 1, BFLOAT16: 5}  # It has no convolution in float64.
_CONVOLUTION_MODE, _DETERMINISTIC_ATTRIBUTE = 0, 1
_STATUSES = dict(enumerate(["Success", "NotInitialized", "InvalidValue", "BadParm", "AllocFailed", "InternalError"]))
_STATUSES |= {6: "NotImplemented", 7: "UnknownError", 8: "UnsupportedOp", 10: "VersionMismatch"}
_DECLINES = ("NotImplemented", "UnsupportedOp")
# Each direction's name in the calls, and the order in which they take the input (0), filter (1) and output (2).
_DIRECTIONS = {
    "forward": ("Forward", (1, 0, 2)),
    "backward_data": ("BackwardData", (2, 1, 0)),
    "backward_filter": ("BackwardWeights", (2, 0, 1)),
}


class Solution(ctypes.Structure):
    """A miopenConvSolution_t. Its id means the same in every release."""

    _fields_ = (("milliseconds", ctypes.c_float), ("workspace_bytes", c_size_t), ("id", c_uint64), ("kind", c_int))


def _signatures() -> dict[str, Sequence[Any]]:
    ints, size, new, described = POINTER(c_int), POINTER(c_size_t), POINTER(c_void_p), [c_void_p] * 5
    signatures: dict[str, Sequence[Any]] = {
        "GetVersion": [size] * 3,
        "CreateWithStream": [new, c_void_p],
        "Destroy": [c_void_p],
        "CreateTensorDescriptor": [new],
        "SetTensorDescriptor": [c_void_p, c_int, c_int, ints, ints],
        "DestroyTensorDescriptor": [c_void_p],
        "CreateConvolutionDescriptor": [new],
        "InitConvolutionNdDescriptor": [c_void_p, c_int, ints, ints, ints, c_int],
        "SetConvolutionGroupCount": [c_void_p, c_int],
        "SetConvolutionAttribute": [c_void_p, c_int, c_int],
        "DestroyConvolutionDescriptor": [c_void_p],
    }
    for name, _ in _DIRECTIONS.values():
        signatures |= {
            f"Convolution{name}GetSolutionCount": [*described, size],
            f"Convolution{name}GetSolution": [*described, c_size_t, size, POINTER(Solution)],
            f"Convolution{name}GetSolutionWorkspaceSize": [*described, c_uint64, size],
            f"Convolution{name}CompileSolution": [*described, c_uint64],
            f"Convolution{name}Immediate": [*[c_void_p] * 9, c_size_t, c_uint64],
        }
    return {f"miopen{name}": types for name, types in signatures.items()}


def _ints(numbers: Sequence[int]) -> Any:
    return (c_int * len(numbers))(*numbers)


class Library:
    """MIOpen, with its handle on one GPU's stream."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self._functions = runtime, libraries.load("MIOpen", _signatures())
        numbers = [c_size_t() for _ in range(3)]
        self.call("GetVersion", *map(byref, numbers))
        self.version = ".".join(str(number.value) for number in numbers)
        runtime.activate()
        self.handle = self.create(self, "CreateWithStream", "Destroy", int(runtime.stream))

    def status(self, name: str, *arguments: Any) -> str | None:
        """Call a function, and return the name of its error, if any."""
        number = self._functions[f"miopen{name}"](*arguments)
        status = _STATUSES.get(number, f"status {number}") if number else None
        if status == "AllocFailed":
            raise DeviceMemoryError("MIOpen ran out of the GPU's memory. Use a smaller batch.")
        return status

    def call(self, name: str, *arguments: Any) -> None:
        """Call a function that can fail only if the library is broken."""
        if status := self.status(name, *arguments):
            raise libraries.broken("MIOpen", RuntimeError(f"miopen{name} gave {status}"))

    def create(self, owner: object, creator: str, destroyer: str, *arguments: Any) -> c_void_p:
        """Return a new object of MIOpen's, which lasts as long as its owner."""
        made = c_void_p()
        self.call(creator, byref(made), *arguments)
        weakref.finalize(owner, self._functions[f"miopen{destroyer}"], made).atexit = False
        return made


class Described:
    """The descriptors of one convolution, which has two or three axes and equal padding at both ends of each."""

    def __init__(self, library: Library, problem: Problem, deterministic: bool) -> None:
        assert isinstance(problem.op, Convolve)
        self._library, self._op, geometry = library, problem.op, problem.op.geometry
        direction, self._order = _DIRECTIONS[str(problem.op.direction)]
        self._prefix, shapes = f"Convolution{direction}", problem.op.shapes(*problem.inputs)
        first, second, result = (self._tensor(shapes[n], DATA_TYPES[problem.inputs[0].dtype]) for n in self._order)
        convolution = library.create(self, "CreateConvolutionDescriptor", "DestroyConvolutionDescriptor")
        window = map(_ints, (geometry.before, geometry.stride, geometry.dilation))
        library.call("InitConvolutionNdDescriptor", convolution, geometry.rank, *window, _CONVOLUTION_MODE)
        library.call("SetConvolutionGroupCount", convolution, geometry.groups)
        library.call("SetConvolutionAttribute", convolution, _DETERMINISTIC_ATTRIBUTE, deterministic)
        self._described = (library.handle, first, second, convolution, result)
        self.solutions = self._find_solutions()  # The likely fastest comes first.

    def _tensor(self, shape: Shape, data_type: int) -> c_void_p:
        """Return a descriptor. MIOpen tells the layout from strides, so axes of size 1 must look channels-last too."""
        tensor = self._library.create(self, "CreateTensorDescriptor", "DestroyTensorDescriptor")
        strides = dense_strides(shape, channels_last(len(shape)))
        self._library.call("SetTensorDescriptor", tensor, data_type, len(shape), _ints(shape), _ints(strides))
        return tensor

    def _find_solutions(self) -> list[Solution]:
        library, count, size = self._library, c_size_t(), c_size_t()
        library.runtime.activate()
        status = library.status(f"{self._prefix}GetSolutionCount", *self._described, byref(count))
        if status in _DECLINES:
            return []
        if status:
            raise libraries.broken("MIOpen", RuntimeError(f"asking for its solutions gave {status}"))
        found = (Solution * count.value)()
        library.call(f"{self._prefix}GetSolution", *self._described, len(found), byref(count), found)
        solutions: list[Solution] = found[: count.value]
        # The listed sizes may come from a database that another release wrote, so they stand only if asking fails.
        for solution in solutions:
            arguments = (*self._described, solution.id, byref(size))
            if not library.status(f"{self._prefix}GetSolutionWorkspaceSize", *arguments):
                solution.workspace_bytes = size.value
        return solutions

    def _use(self, name: str, *arguments: Any) -> None:
        """Call a function whose failure is that of one solution, which the selector may then pass over."""
        if status := self._library.status(f"{self._prefix}{name}", *arguments):
            raise DeviceError(f"miopen{self._prefix}{name} gave {status}. MIOpen says more under MIOPEN_LOG_LEVEL=5.")

    def launch(self, solution: int, inputs: Sequence[int], output: int, workspace: int, nbytes: int) -> Launch:
        """Return the launch of a solution on these addresses. It is compiled now, ahead of any capture."""
        self._library.runtime.activate()
        self._use("CompileSolution", *self._described, solution)
        (handle, first, second, convolution, result), by_role = self._described, self._op.roles(inputs, output)

        def start(argument: bytes) -> None:
            a, b, y, scratch = from_words(argument)
            self._use("Immediate", handle, first, a, second, b, convolution, result, y, scratch, nbytes, solution)

        # The workspace must be null exactly when its size is 0.
        return Relocatable(start, as_words([*(by_role[n] for n in self._order), workspace if nbytes else 0]))
