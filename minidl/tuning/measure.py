"""Timing and checking candidates on scratch buffers, so that a search never touches the user's data."""

import math
from typing import Protocol

import numpy as np

from minidl.codegen.contraction import Contraction
from minidl.core.device import Buffer, Device, Launch
from minidl.core.elementwise import Elementwise
from minidl.ir import expr
from minidl.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, HALVES, INT64, UINT8, Array
from minidl.ir.operation import Problem
from minidl.ir.scope import Scope
from minidl.ir.spec import Spec
from minidl.support.errors import DeviceMemoryError
from minidl.support.forks import cached_property
from minidl.tuning import attention_oracle, contraction_oracle
from minidl.tuning.solver import Binding

GUARD_BYTES = 4096
POISON = np.full(2**16, 0xFF, UINT8)  # These bytes are NaN in every float type.
NAN_SAMPLE = 1024  # This many elements of a result show what a kernel does with NaN.
READ_BYTES = 2**22  # A result comes to the host in pieces of about this size.
# As fractions of the largest true value: several times the rounding of an honest algorithm, Winograd's included.
TOLERANCES = {FLOAT64: 1e-9, FLOAT32: 2e-4, FLOAT16: 1e-2, BFLOAT16: 3e-2}
TF32_TOLERANCE = 1e-2
_EQUAL_WORDS = Elementwise(expr.arg(0, INT64).equals(expr.arg(1, INT64)), BOOL)


def _repeat(device: Device, buffer: Buffer, block: Array) -> Buffer:
    """Fill a buffer with copies of a block, all but the first made on the device."""
    block = block.reshape(-1)[: buffer.nbytes // block.itemsize]
    device.write(buffer.part(0, block.nbytes), Spec(block.shape, block.dtype), block)
    filled = block.nbytes
    while filled < buffer.nbytes:
        count = min(filled, buffer.nbytes - filled)
        device.copy(buffer.part(filled, count), buffer.part(0, count))
        filled += count
    return buffer


def _is_periodic(device: Device, buffer: Buffer, period: int) -> bool:
    """Whether the device finds that a buffer repeats after so many bytes. It is not asked if those are unaligned."""
    if period >= buffer.nbytes or math.gcd(period, buffer.nbytes) % max(device.alignment, INT64.itemsize):
        return False
    words = Spec(((buffer.nbytes - period) // INT64.itemsize,), INT64)
    choice = device.choose(Problem(_EQUAL_WORDS, (words, words)), Scope())
    equal, workspace = device.allocate(words.size), device.allocate(choice.workspace_bytes)
    device.prepare([choice])
    with device.exclusive:
        device.bind(choice, [buffer.part(0, words.nbytes), buffer.part(period, words.nbytes)], [equal], workspace)()
    return bool(device.read(equal, words._replace(dtype=BOOL)).all())


def _largest(values: Array) -> float:
    """Return the largest magnitude, or NaN if there is one."""
    return float(np.maximum(values.max(), -values.min()))


def scratch(device: Device, spec: Spec) -> Buffer:
    """Return a buffer of random values, since zeros run faster than real data."""
    block = np.random.default_rng(0).standard_normal(min(spec.size, 2**16)).astype(spec.dtype)
    return _repeat(device, device.allocate(spec.nbytes), block)


def keeps_nan(device: Device, problem: Problem, binding: Binding) -> bool:
    """Whether a candidate gives NaN for inputs of NaN. Libraries do not say, so one that is in doubt is run once."""
    if not binding.solver.may_lose_nan(problem):
        return True
    (spec,), largest = problem.outputs, max(each.nbytes for each in problem.inputs)
    try:
        poison = _repeat(device, device.allocate(largest), POISON)
        output, workspace = device.allocate(spec.nbytes), device.allocate(binding.candidate.workspace_bytes)
    except DeviceMemoryError:
        return False
    with device.exclusive:
        binding.bind(problem, [poison.part(0, each.nbytes) for each in problem.inputs], [output], workspace)()
    sample = Spec((min(spec.size, NAN_SAMPLE),), spec.dtype)
    return bool(np.isnan(device.read(output.part(0, sample.nbytes), sample).astype(FLOAT32)).all())


class Guarded:
    """A buffer between two zones that nothing may write, and whose NaNs spoil a result that depends on them."""

    def __init__(self, device: Device, nbytes: int) -> None:
        self.device, self.whole = device, device.allocate(nbytes + 2 * GUARD_BYTES)
        self.buffer = self.whole.part(GUARD_BYTES, nbytes)

    def poison(self) -> None:
        _repeat(self.device, self.whole, POISON)

    def is_intact(self) -> bool:
        zones = (self.whole.part(start, GUARD_BYTES) for start in (0, self.whole.nbytes - GUARD_BYTES))
        return all((self.device.read(zone, Spec((GUARD_BYTES,), UINT8)) == POISON[0]).all() for zone in zones)


class Oracle(Protocol):
    """A source of operands and of their true results, in the order of memory. Each repeats to fill its buffer."""

    def operands(self, problem: Problem) -> list[Array]: ...

    def results(self, problem: Problem, arrays: list[Array]) -> list[Array]: ...


class Bench:
    """One problem's scratch operands. A candidate's workspace lasts only while it runs, so there is one at a time."""

    def __init__(self, device: Device, problem: Problem, oracle: Oracle | None = None) -> None:
        usual: Oracle = contraction_oracle if problem.op.contraction else attention_oracle
        self.device, self.problem, self._oracle = device, problem, oracle or usual
        self._inputs = [Guarded(device, spec.nbytes) for spec in problem.inputs]
        self._outputs = [Guarded(device, spec.nbytes) for spec in problem.outputs]
        self._operands = self._oracle.operands(problem)
        self._fill()

    def _fill(self) -> None:
        for guarded in (*self._inputs, *self._outputs):
            guarded.poison()
        for guarded, array in zip(self._inputs, self._operands, strict=True):
            _repeat(self.device, guarded.buffer, array)

    def _bind(self, binding: Binding, workspace: Guarded) -> Launch:
        """Return a launch on the scratch buffers. It leaves out a folded convolution's packing, which is done once."""
        inputs, op = [x.buffer for x in self._inputs], self.problem.op
        if isinstance(op, Contraction) and op.folded and (nbytes := binding.packed_bytes(self.problem)):
            inputs.append(self.device.allocate(nbytes))
            with self.device.exclusive:
                binding.bind_packing(self.problem, inputs[1], inputs[-1])()
        return binding.bind(self.problem, inputs, [y.buffer for y in self._outputs], workspace.buffer)

    def seconds(self, binding: Binding, runs: int, hopeless: float) -> float:
        """Return the best time, since noise only adds. A first run slower than `hopeless` is the only one."""
        workspace = Guarded(self.device, binding.candidate.workspace_bytes)
        launch = self._bind(binding, workspace)
        (first,) = self.device.time_each([launch])
        return first if first > hopeless else min(first, *self.device.time_each([launch] * runs))

    def check(self, binding: Binding) -> tuple[float, str | None]:
        """Return the candidate's error, and its fault if it has one."""
        workspace = Guarded(self.device, binding.candidate.workspace_bytes)
        workspace.poison()
        self._fill()
        # It runs twice, so that one that spoils its inputs is wrong.
        self.device.time_each([self._bind(binding, workspace)] * 2)
        error = max(map(self._error, self._outputs, self.problem.outputs, self.expected))
        dtype = self.problem.inputs[0].dtype
        if not all(guarded.is_intact() for guarded in (*self._inputs, *self._outputs, workspace)):
            return error, "it writes outside its buffers"
        tolerance = TF32_TOLERANCE if binding.context.rounds_to_tf32(dtype) else TOLERANCES[dtype]
        return error, None if error <= tolerance else f"its result is off by {error:.2g} of the largest value"

    @cached_property
    def expected(self) -> list[Array]:
        """The true outputs, each flat and with enough bits to measure an error."""
        results = zip(self._oracle.results(self.problem, self._operands), self.problem.outputs, strict=True)
        return [np.ravel(x).astype(FLOAT32 if spec.dtype in HALVES else FLOAT64, copy=False) for x, spec in results]

    def _error(self, output: Guarded, spec: Spec, expected: Array) -> float:
        """Return the error over the whole output, at most 1. What repeats its start bit for bit is not read."""
        itemsize, repeats = spec.dtype.itemsize, expected.size < spec.size
        step = expected.size * max(READ_BYTES // expected.nbytes, 1) if repeats else READ_BYTES // itemsize
        end = step if repeats and _is_periodic(self.device, output.buffer, step * itemsize) else spec.size
        worst = 0.0
        for start in range(0, end, step):
            piece = Spec((min(step, spec.size - start),), spec.dtype)
            errors = self.device.read(output.buffer.part(start * itemsize, piece.nbytes), piece).astype(expected.dtype)
            with np.errstate(invalid="ignore", over="ignore"):
                errors -= np.resize(expected, errors.size) if repeats else expected[start : start + step]
                worst = np.maximum(worst, _largest(errors))
        return float(np.fmin(worst / (_largest(expected) or 1), 1))
