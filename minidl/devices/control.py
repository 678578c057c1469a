"""Running the ops that hold subgraphs. Each subgraph is lowered once, to a routine that takes any buffers."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from minidl.core import fusing
from minidl.core.device import Buffer, Device, Launch
from minidl.core.elementwise import compute
from minidl.core.subgraph import Subgraph
from minidl.core.tensor import Tensor
from minidl.ir import expr
from minidl.ir.graph import Value
from minidl.ir.operation import Choice, Problem
from minidl.ir.spec import Spec
from minidl.ops.control.cond_op import Cond
from minidl.ops.control.scan_op import Scan
from minidl.support.sizes import aligned
from minidl.tuning.solver import Binding, Candidate, Context, Solver

REMEMBERED_OPS = 256


class Rows(NamedTuple):
    """A buffer of which each step of a loop has one row."""

    whole: Buffer
    row_bytes: int
    is_written: bool

    def row(self, number: int) -> Buffer:
        return self.whole.part(number * self.row_bytes, self.row_bytes)


def row_sizes(op: Scan) -> list[int]:
    """Return the bytes in a row of each sequence that a loop reads or writes."""
    values = (*op.body.inputs[op.carries : op.dense_operands], *op.body.outputs[op.carries :])
    return [spec.nbytes for spec in _dense(values)]


def with_staged_rows(
    operands: Sequence[Buffer | Rows], staging: Buffer, wanted: Callable[[int], bool]
) -> tuple[list[Buffer], dict[int, Rows]]:
    """Return a step's buffers, in which the rows of some sizes have a place in `staging`, and those by position."""
    buffers, staged, offset = [], {}, 0
    for position, each in enumerate(operands):
        if isinstance(each, Rows) and wanted(each.row_bytes):
            buffers.append(staging.part(offset, each.row_bytes))
            staged[position], offset = each, offset + aligned(each.row_bytes)
        else:
            buffers.append(each.row(0) if isinstance(each, Rows) else each)
    return buffers, staged


def _dense(values: Sequence[Value]) -> list[Spec]:
    return [Spec(value.spec.shape, value.spec.dtype) for value in values]


def _as_given(values: Sequence[Value], specs: Sequence[Spec]) -> list[Spec]:
    """Return the specs of a subgraph's inputs as the op got them. It got a stand-in for each that is empty."""
    return [spec if own.size else own for own, spec in zip(_dense(values), specs, strict=True)]


class ControlFlow(Solver):
    """Runs loops and branches from the host. A candidate's configuration holds the lowered subgraphs."""

    engine = "control"
    ops = (Scan, Cond)

    def __init__(self, device: Device) -> None:
        self.device = device
        self.skips_branches = device.on_host  # Otherwise both run, and each result is selected.
        self._choice = functools.lru_cache(REMEMBERED_OPS)(self._choose)

    def choose(self, problem: Problem, context: Context) -> Choice:
        return self._choice(problem, context, self.device.revision)

    def _choose(self, problem: Problem, context: Context, revision: int) -> Choice:
        (candidate,) = self.candidates(problem, context)
        binding = Binding(self, candidate, context)
        return Choice(problem, self.engine, candidate.algorithm, candidate.workspace_bytes, "heuristic", (), binding)

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        op = problem.op
        if isinstance(op, Scan):
            step = self._lowered_step(op, problem.inputs, context.fixed_sizes)
            workspace = aligned(step.scratch_bytes) + self.staging_bytes(op)
            yield Candidate(f"{op.length} steps of {len(step.choices)} launches", workspace, (step,))
        else:
            assert isinstance(op, Cond)
            branches = self._lowered_branches(op, problem.inputs, context.fixed_sizes)
            launches = " or ".join(str(len(each.choices)) for each in branches)
            yield Candidate(f"{launches} launches", max(each.scratch_bytes for each in branches), tuple(branches))

    def _lowered_step(self, op: Scan, specs: Sequence[Spec], fixed_sizes: bool) -> fusing.InPlace:
        body, dense = op.body, op.dense_operands

        def step(inputs: Sequence[Tensor], olds: Sequence[Tensor]) -> Sequence[Tensor]:
            return body([*olds[: op.carries], *inputs], self.device)

        inputs = [*_dense(body.inputs[op.carries : dense]), *_as_given(body.inputs[dense:], specs[dense:])]
        return fusing.fuser.in_place(step, inputs, _dense(body.outputs), self.device, fixed_sizes)

    def _lowered_branches(self, op: Cond, specs: Sequence[Spec], fixed_sizes: bool) -> list[fusing.InPlace]:
        def one(branch: Subgraph, inputs: Sequence[Tensor], olds: Sequence[Tensor]) -> Sequence[Tensor]:
            return branch(inputs[1:], self.device)

        def both(inputs: Sequence[Tensor], olds: Sequence[Tensor]) -> Sequence[Tensor]:
            pairs = zip(*(one(branch, inputs, olds) for branch in op.subgraphs), strict=True)
            return [compute(expr.where, inputs[0], *pair) for pair in pairs]

        inputs = [specs[0], *_as_given(op.if_true.inputs, specs[1:])]
        apart: list[fusing.Update] = [functools.partial(one, branch) for branch in op.subgraphs]
        updates, outputs = apart if self.skips_branches else [both], _dense(op.if_true.outputs)
        return [fusing.fuser.in_place(update, inputs, outputs, self.device, fixed_sizes) for update in updates]

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        """A GPU would put off a routine whose kernels are still compiling, and so leave it out of a capture."""
        lowered: Any = candidate.configuration
        choices = (choice for each in lowered for choice in each.choices)
        return [source for choice in choices for source in Binding.of(choice).sources(choice.problem)]

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        lowered: Any = candidate.configuration
        op = problem.op
        if not isinstance(op, Scan):
            launches = [functools.partial(each.routine, [*inputs, *outputs, workspace]) for each in lowered]
            return self.branch(inputs[0], problem.inputs[0], *launches) if self.skips_branches else launches[0]
        body, carries, dense, scratch_bytes = op.body, op.carries, op.dense_operands, aligned(lowered[0].scratch_bytes)
        read = zip(inputs[carries:dense], _dense(body.inputs[carries:dense]), strict=True)
        written = zip(outputs[carries:], _dense(body.outputs[carries:]), strict=True)
        operands: list[Buffer | Rows] = [Rows(buffer, row.nbytes, False) for buffer, row in read]
        operands += [*inputs[dense:], *outputs[:carries]]
        operands += [*(Rows(buffer, row.nbytes, True) for buffer, row in written), workspace.part(0, scratch_bytes)]
        staging = workspace.part(scratch_bytes, workspace.nbytes - scratch_bytes)
        loop = self.loop(op, lowered[0], operands, staging)
        starts = [(carry, first) for carry, first in zip(outputs[:carries], inputs, strict=False) if carry.nbytes]

        def launch() -> None:
            for carry, first in starts:  # A carry is updated in place, in the buffer of its output.
                self.device.copy(carry, first)
            loop()

        return launch

    def _is_misaligned(self, row_bytes: int) -> bool:
        return row_bytes % self.device.alignment != 0

    def staging_bytes(self, op: Scan) -> int:
        """Return how much memory `loop` needs."""
        return sum(map(aligned, filter(self._is_misaligned, row_sizes(op))))

    def loop(self, op: Scan, step: fusing.InPlace, operands: Sequence[Buffer | Rows], staging: Buffer) -> Launch:
        """Return a launch that calls `step` on each row where it lies, or on a copy if no kernel could start there."""
        first, staged = with_staged_rows(operands, staging, self._is_misaligned)
        moving = [(n, *x.whole, x.row_bytes) for n, x in enumerate(operands) if isinstance(x, Rows) and n not in staged]
        read, written = ([(first[n], x) for n, x in staged.items() if x.is_written == way] for way in (False, True))
        copy = self.device.copy

        def launch() -> None:
            buffers = first.copy()
            for number in range(op.length)[:: -1 if op.reverse else 1]:
                for position, memory, offset, _, address, nbytes in moving:  # This is `Rows.row`, at half the cost.
                    start = number * nbytes
                    buffers[position] = tuple.__new__(Buffer, (memory, offset + start, nbytes, address + start))
                for place, rows in read:
                    copy(place, rows.row(number))
                step.routine(buffers)
                for place, rows in written:
                    copy(rows.row(number), place)

        return launch

    def branch(self, predicate: Buffer, spec: Spec, if_true: Launch, if_false: Launch) -> Launch:
        """Return a launch of whichever of two a bool chooses."""
        return lambda: (if_true if self.device.read(predicate, spec) else if_false)()
