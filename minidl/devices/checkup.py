"""The checkup: every solver of a device, run on a few problems, compared with the reference, and timed."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from minidl.codegen.contraction import Contraction, Formula, StandardEpilogue, standard_epilogue
from minidl.codegen.fused import ColumnSums, Fused, Member, ProductNest
from minidl.core.backprop import Backward
from minidl.core.device import device as find_device
from minidl.core.device import strided
from minidl.core.dispatch import apply
from minidl.core.elementwise import Elementwise
from minidl.core.op import Op
from minidl.core.reductions import Moments, Reduce
from minidl.core.sum_of_squares import SumOfSquares
from minidl.core.tensor import Tensor, upload
from minidl.devices.base import SolverDevice
from minidl.ir import expr
from minidl.ir.dtypes import FLOAT32, FLOAT64, INT64, UINT8, Array, DType
from minidl.ir.operation import Operation, Problem
from minidl.ir.scope import LOW_PRECISION, Scope, Settings
from minidl.ir.spec import Spec
from minidl.ops.attention import Attention
from minidl.ops.convolution import ConvForward, Geometry
from minidl.ops.cumulative import Cumulative
from minidl.ops.gathering import Overwrite, Scatter
from minidl.ops.pooling import AveragePool, Window
from minidl.ops.products import Matmul, UsedLines
from minidl.ops.recurrent import RecurrentSteps
from minidl.ops.sorting import Argsort
from minidl.tuning.measure import Bench
from minidl.tuning.solver import Binding, Context, Solver

TIMED_RUNS = 3
INDICES = 20  # Integer operands are sorted, and below this.
SLOW_SECONDS = 0.02  # A first run that takes this long is the only one that is timed.

# Layers of the kinds that have solvers of their own: channels, outputs, side of the image, kernel, stride and groups.
_LAYERS = [
    (64, 64, 56, 3, 1, 1),
    (256, 128, 28, 1, 1, 1),
    (3, 64, 112, 7, 2, 1),
    (96, 96, 56, 3, 1, 96),
]
_SPECIAL_LAYERS = [
    (32, 32, 112, 3, 1, 1),  # few channels
    (32, 8, 12, 5, 1, 1),  # a large filter with few outputs
    (32, 64, 28, 3, 1, 32),  # a depth multiplier
]


class Finding(NamedTuple):
    """How one solver did on one problem."""

    solver: Solver
    precision: str
    problem: Problem
    seconds: float | None = None
    error: float | None = None  # as a fraction of the largest true value
    fault: str | None = None


def _directions(dtype: DType, batch: int, layer: Sequence[int]) -> list[Problem]:
    channels, outputs, side, kernel, stride, groups = layer
    op = ConvForward(Geometry((stride, stride), ((kernel // 2,) * 2,) * 2, groups=groups))
    x = Spec.channels_last((batch, channels, side, side), dtype)
    w = Spec.channels_last((outputs, channels // groups, kernel, kernel), dtype)
    return [Problem(op, (x, w)), *op.backward_problems(x, w)]


def _convolutions(dtype: DType, batch: int) -> Iterator[Problem]:
    for layer in _LAYERS:
        yield from (directions := _directions(dtype, batch, layer))
        if layer == _LAYERS[0]:
            yield StandardEpilogue(bias=True, relu=True).attached_to(directions[0], folded=True)


def _products(dtype: DType, side: int) -> Iterator[Problem]:
    """Yield a dense layer's three directions, a small, a thin and a long product, and a fused one."""
    by_rows, by_columns = (Spec.dense((side, side), dtype, order) for order in ((0, 1), (1, 0)))
    for operands in ((by_rows, by_columns), (by_rows, by_rows), (by_columns, by_rows)):
        yield Problem(Matmul(), operands)
    yield Problem(Matmul(), (Spec((32, 40), dtype), Spec((40, 24), dtype)))
    yield Problem(Matmul(), (Spec.dense((256, 4096), dtype, (1, 0)), Spec((4096, 256), dtype)))
    yield Problem(Matmul(), (Spec((2, side), dtype), by_columns))
    yield StandardEpilogue(bias=True, relu=True).attached_to(Problem(Matmul(), (Spec((side, side), dtype),) * 2))


def _attention(dtype: DType, batch: int, length: int) -> Iterator[Problem]:
    op, inputs = Attention(0.125, is_causal=True), (Spec((batch, 4, length, 64), dtype),) * 3
    yield Problem(op, inputs)
    y, log_sums = op.infer(*inputs)
    backward = Backward(op, inputs, tuple(op.saves(*inputs)), (True, False), (True,) * 3, selected=False)
    yield Problem(backward, (*inputs, y, log_sums, y))


def _recurrence(dtype: DType, batch: int) -> Problem:
    """Return a short, narrow LSTM. The weights are drawn as large as any operand, so a wide one would be chaotic."""
    state = Spec((batch, 4), FLOAT32)
    inputs = Spec((2, batch, 16), dtype), Spec((16, 4), dtype), state, state
    return Problem(RecurrentSteps("lstm", reverse=False, has_bias=False, is_masked=False), inputs)


def _memory_bound(dtype: DType, batch: int) -> Iterator[Problem]:
    x = Spec.channels_last((batch, 64, 28, 28), dtype)
    yield Problem(Elementwise(expr.call("tanh", expr.arg(0, dtype)) * expr.arg(1, dtype), dtype), (x, x))
    yield Problem(Reduce("sum", (0, 2, 3), dtype), (x,))
    yield Problem(AveragePool(Window.parse(3, 2, 1, False), False), (x,))
    rows, keys = Spec((128 * batch, 256), dtype), Spec((1, 128 * batch, 1), INT64)
    yield Problem(Scatter("add", INDICES), (Spec((), FLOAT32), Spec((1, *rows.shape), dtype), keys))
    yield Problem(Argsort(100, descending=True), (Spec((batch, 5000), dtype),))
    yield Problem(Argsort(batch << 14, descending=False), (Spec((1, batch << 14), dtype),))
    yield Problem(Cumulative("add"), (Spec((batch, 5000, 1), FLOAT32),))
    yield Problem(UsedLines(0), (rows, rows))
    yield Problem(Overwrite(0), (rows, Spec((2, 256), dtype), Spec((), INT64)))


def _problems(device: SolverDevice, precision: str) -> list[Problem]:
    """Return the problems for a precision. A CPU computes all in float32, so the others need only a few there."""
    dtype, (batch, side) = LOW_PRECISION.get(precision, FLOAT32), (32, 1024) if device.asynchronous else (2, 256)
    if precision != "fp32" and not device.asynchronous:
        return [] if precision == "tf32" else [next(_convolutions(dtype, batch)), next(_products(dtype, side))]
    contractions = [*_convolutions(dtype, batch), *_products(dtype, side)]
    others = [*_attention(dtype, 2, side // 2), _recurrence(dtype, batch), *_memory_bound(dtype, batch)]
    return contractions if precision == "tf32" else [*contractions, *others]


def _with_moments(core: Problem, axes: tuple[int, ...]) -> Problem:
    """Return a product or a convolution in one kernel with the statistics that a batch norm takes of it."""
    moments = Problem(Moments(axes), core.outputs)
    return Problem(ProductNest(Fused.of(moments)).computing(0, core.op, core.outputs, stored=True), core.inputs)


def _gated_product(dtype: DType) -> Problem:
    gated = Formula(expr.arg(0, dtype) * expr.call("sigmoid", expr.arg(2, dtype)), dtype)
    inputs = Spec((4096, 256), dtype), Spec((256, 1280), dtype), Spec((4096, 1280), dtype)
    return Problem(Contraction(Matmul(), (None, None), (gated,)), inputs)


def _column_sums(dtype: DType) -> Problem:
    """Return a kernel that centres rows, and sums their products with a second operand down the columns."""
    x, first = Spec((512, 256), dtype), expr.arg(0, dtype)
    members = (
        Member(Reduce("sum", (1,), FLOAT32), (0,)),
        Member(Elementwise(first - expr.arg(1, FLOAT32) / x.shape[1], dtype), (0, 2)),
        Member(Elementwise(first * expr.arg(1, dtype), FLOAT32), (3, 1)),
    )
    return Problem(ColumnSums(Fused(members, (3, 4)), (Reduce("sum", (0,), FLOAT32),)), (x, x))


def _special_problems(device: SolverDevice, precision: str) -> Iterator[Problem]:
    """Yield problems for a GPU's narrow solvers. Several of those take only what fills all the multiprocessors."""
    if not device.asynchronous or precision == "tf32":
        return
    dtype = LOW_PRECISION.get(precision, FLOAT32)
    for layer in _SPECIAL_LAYERS:
        yield from _directions(dtype, 32, layer)
    yield from _attention(dtype, 32, 128)
    keys = Spec((2, 4, 1024, 64), dtype)
    yield Problem(Attention(0.125, is_causal=False), (Spec((2, 4, 1, 64), dtype), keys, keys))
    yield _gated_product(dtype)
    yield _with_moments(Problem(Matmul(), (Spec((2**16, 64), dtype), Spec((64, 128), dtype))), (0,))
    yield _with_moments(_directions(dtype, 8, (32, 32, 28, 3, 1, 32))[0], (0, 2, 3))
    yield _with_moments(_directions(dtype, 16, _LAYERS[0])[0], (0, 2, 3))
    yield _column_sums(dtype)
    yield Problem(SumOfSquares(), (Spec((300, 256), dtype), Spec((77,), dtype)))


def _evaluated(op: Operation, *inputs: Tensor) -> Sequence[Tensor]:
    """Return an op's results. One that the compiler makes is run as the ops that it is made of."""
    values = list(inputs)
    if isinstance(op, Fused):
        for member in op.members:
            values += _evaluated(member.op, *(values[n] for n in member.inputs))
        return [values[n] for n in op.outputs]
    if isinstance(op, ProductNest):
        for slot, core, second in zip(op.slots, op.cores, inputs[-len(op.cores) :], strict=True):
            (values[slot],) = _evaluated(core, inputs[slot], second)
        return _evaluated(op.nest, *values)
    if isinstance(op, ColumnSums):
        outputs, count = _evaluated(op.by_rows, *inputs), len(op.sums)
        return [*outputs[:-count], *(apply(*each)[0] for each in zip(op.sums, outputs[-count:], strict=True))]
    if isinstance(op, Contraction):
        assert not (any(op.prologues) or op.reduces)
        (values[0],) = _evaluated(op.core, *inputs[:2])
        compacted = (expr.compact(formula.value) for formula in op.epilogue)
        return [apply(Elementwise(value, FLOAT64), *(values[n] for n in used))[0] for value, used in compacted]
    assert isinstance(op, Op)
    return apply(op, *inputs)


class _ReferenceOracle:
    """Random operands, and their result in float64 on the reference device. Both are in the order of memory."""

    def operands(self, problem: Problem) -> list[Array]:
        random = np.random.default_rng(0)
        return [
            np.sort(random.integers(INDICES, size=spec.size))
            if spec.dtype == INT64
            else random.standard_normal(spec.size, np.float32).astype(spec.dtype)
            for spec in problem.inputs
        ]

    def results(self, problem: Problem, arrays: list[Array]) -> list[Array]:
        values = [strided(array.view(UINT8), 0, spec) for array, spec in zip(arrays, problem.inputs, strict=True)]
        inputs = [upload(x if x.dtype == INT64 else x.astype(FLOAT64), find_device("reference")) for x in values]
        outputs = zip(_evaluated(problem.op, *inputs), problem.outputs, strict=True)
        return [y.numpy().astype(FLOAT64).transpose(spec.order) for y, spec in outputs]


def _bench(device: SolverDevice, problem: Problem) -> Bench:
    """Return a bench with a search's own oracle, which is the quicker, if that knows the problem."""
    is_known = problem.op.is_tuned and standard_epilogue(problem) is not None
    return Bench(device, problem, None if is_known else _ReferenceOracle())


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.400}"


def _plan(device: SolverDevice) -> tuple[dict[tuple[str, Problem], list[Binding]], list[Finding]]:
    """Each solver's first candidate for each problem that it takes, and the solvers that failed to offer one.

    A last resort is slow to compile and to run, so it gets only one problem of each kind. The special problems go only
    to the solvers that took none of the others.
    """
    bindings: dict[tuple[str, Problem], list[Binding]] = {}
    failures: list[Finding] = []

    def offer(problems: Iterable[Problem], solvers: Sequence[Solver], context: Context) -> set[Solver]:
        """Return the solvers that took any of the problems."""
        tried = set[tuple[Solver, type]]()
        for problem, solver in itertools.product(problems, solvers):
            kind = (solver, type(problem.op))
            if not isinstance(problem.op, solver.ops) or (solver.last_resort and kind in tried):
                continue
            try:
                takes = solver.suits(problem, context) and not solver.refusal(problem, context)
                candidate = next(iter(solver.candidates(problem, context)), None) if takes else None
            except Exception as error:
                failures.append(Finding(solver, context.precision, problem, fault=_describe(error)))
                continue
            if candidate is not None:
                tried.add(kind)
                bindings.setdefault((context.precision, problem), []).append(Binding(solver, candidate, context))
        return {solver for solver, _ in tried}

    for precision in device.precisions:
        context = device.context(Scope(Settings(precision)))
        busy = offer(_problems(device, precision), device.selector.solvers, context)
        idle = [solver for solver in device.selector.solvers if solver not in busy]
        offer(_special_problems(device, precision), idle, context._replace(fixed_sizes=True))
    return bindings, failures


def checkup(device: SolverDevice) -> list[Finding]:
    """Run every solver in every precision that the device has. A solver that raises is a finding like any other."""
    bindings, findings = _plan(device)
    planned = [(problem, binding) for (_, problem), each in bindings.items() for binding in each]
    device.compile([source for problem, binding in planned for source in binding.sources(problem)])
    for (precision, problem), each in bindings.items():
        bench = _bench(device, problem)
        for binding in each:
            try:
                error, fault = bench.check(binding)
                seconds = bench.seconds(binding, TIMED_RUNS, SLOW_SECONDS)
                findings.append(Finding(binding.solver, precision, problem, seconds, error, fault))
            except Exception as raised:
                findings.append(Finding(binding.solver, precision, problem, fault=_describe(raised)))
    return findings
