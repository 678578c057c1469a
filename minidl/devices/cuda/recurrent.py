"""A recurrent layer's steps in one launch each way, by recurrent.cu, on GPUs whose blocks form clusters."""

import functools
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any

from minidl.codegen.index import ZERO
from minidl.core.backprop import Backward
from minidl.core.device import Buffer, Launch, in_order
from minidl.core.reductions import Reduce
from minidl.devices.gpu.kernel_cache import Runner
from minidl.devices.gpu.nests.emit import Block
from minidl.devices.gpu.solver import size_refusal
from minidl.devices.gpu.sources import c_type, filled_text
from minidl.ir import expr
from minidl.ir.dtypes import BOOL, FLOAT32, HALVES, DType
from minidl.ir.expr import Expr
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.ops.products import Matmul
from minidl.ops.recurrent import CELLS, RecurrentSteps
from minidl.support.sizes import aligned, ceil_div
from minidl.tuning.solver import Binding, Candidate, Context, Solver

UNITS, ROWS = 32, 8  # The hidden units of a block, and the samples of a cluster.
PORTABLE_CLUSTER, LARGEST_CLUSTER = 8, 16  # Blocks.
ROOM_FOR_LARGEST = 128  # With so many multiprocessors, one of a GPU's eight groups of them holds the largest cluster.
MOST_BLOCKS = 4  # For each multiprocessor. Beyond this a product and a kernel for each step are quicker.


def _forward(problem: Problem) -> tuple[Any, Sequence[Spec]]:
    """Return the op that a problem runs or differentiates, and the specs of its inputs."""
    op = problem.op
    return (op.forward, op.specs) if isinstance(op, Backward) else (op, problem.inputs)


def _statements(results: Sequence[Expr], names: dict[Expr, str]) -> list[str]:
    block = Block(defaultdict(frozenset), 1, ZERO)
    block.names |= names
    values = list(map(block.value, results))
    return [*block.lines, *(f"result[{n}] = {value};" for n, value in enumerate(values))]


@functools.cache
def _source(op: RecurrentSteps, width: int, dtype: DType, bias: DType) -> str:
    """Return the kernels, with the cell's formulas and those of its gradient, which are derived from them."""
    cell, names = CELLS[op.cell], {(running := expr.arg(0, BOOL)): "running"}

    def array(name: str, count: int) -> list[Expr]:
        elements = [expr.arg(len(names) + n, FLOAT32) for n in range(count)]
        names.update({element: f"{name}[{n}]" for n, element in enumerate(elements)})
        return elements

    x, product, old = array("x", cell.gates), array("product", cell.gates), array("old", cell.states)
    new = [expr.where(running, *pair) for pair in zip(cell.step(expr.call, x, product, old), old, strict=True)]
    gradients = expr.backpropagate(dict(zip(new, array("d", cell.states), strict=True)))
    constants = {"GATES": cell.gates, "STATES": cell.states, "WIDTH": width, "BLOCKS": ceil_div(width, UNITS)}
    constants |= {"REVERSE": op.reverse, "BIASED": op.has_bias, "MASKED": op.is_masked, "QUICK": True}
    sections = {
        "element": [f"using T = {c_type(dtype)};", f"using Bias = {c_type(bias)};"],
        "cell": _statements(new, names),
        "cell_gradient": _statements([gradients[each] for each in (*x, *product, *old)], names),
    }
    text = (resources.files("minidl.devices.cuda") / "recurrent.cu").read_text(encoding="utf-8")
    return filled_text(text, constants, sections)


def _factor_bytes(problem: Problem) -> tuple[int, int]:
    """Return the workspace that the factors of the weights' gradients take: the products' gradients, and the states."""
    (op, (projected, *_)), needs = _forward(problem), getattr(problem.op, "needs_grad", ())
    is_an_output = CELLS[op.cell].adds_terms and any(needs[:1])  # The projected inputs then have the same gradient.
    by_products = any(needs[1 : 2 + op.has_bias]) and not is_an_output
    return aligned(projected.nbytes * by_products), aligned(projected.nbytes // CELLS[op.cell].gates * any(needs[1:2]))


class PersistentSteps(Solver):
    """Runs 16-bit layers whose weights fit in one cluster's registers. Other solvers sum the weights' gradients."""

    engine = "cuda"
    ops = (RecurrentSteps, Backward)

    def __init__(self, runner: Runner, products: Solver, reductions: Solver) -> None:
        self.runner, self.products, self.reductions = runner, products, reductions

    def suits(self, problem: Problem, context: Context) -> bool:
        (op, specs), target = _forward(problem), self.runner.target
        if not isinstance(op, RecurrentSteps) or int(target.architecture.removeprefix("sm_")) < 90:
            return False
        if isinstance(problem.op, Backward) and any(problem.op.has_grad[op.result_count :]):
            return False  # This is part of a second derivative.
        has_room = target.multiprocessors >= ROOM_FOR_LARGEST and target.architecture in ("sm_90", "sm_100")
        fits = specs[1].shape[1] <= UNITS * (LARGEST_CLUSTER if has_room else PORTABLE_CLUSTER)
        return specs[0].dtype in HALVES and fits

    def refusal(self, problem: Problem, context: Context) -> str | None:
        return size_refusal(problem)

    def _blocks(self, problem: Problem) -> int:
        _, (projected, weight, *_) = _forward(problem)
        return ceil_div(projected.shape[1], ROWS) * ceil_div(weight.shape[1], UNITS)

    def beats_decomposition(self, problem: Problem) -> bool:
        return self._blocks(problem) <= MOST_BLOCKS * self.runner.target.multiprocessors

    def _sums(self, problem: Problem) -> dict[int, tuple[Solver, Problem]]:
        """Return how the gradients of the weight and of the bias are summed over all the steps, by their positions."""
        if not isinstance(problem.op, Backward):
            return {}
        op, (projected, weight, third, *_) = _forward(problem)
        samples, (gates, width) = projected.shape[0] * projected.shape[1], weight.shape
        gradients, hidden = Spec((samples, gates), weight.dtype), Spec((samples, width), weight.dtype)
        sums = {1: (self.products, Problem(Matmul(), (gradients.transposed((1, 0)), hidden)))}
        if op.has_bias:
            sums[2] = self.reductions, Problem(Reduce("sum", (0,), third.dtype), (gradients,))
        return {position: each for position, each in sums.items() if problem.op.needs_grad[position]}

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        sums = [next(solver.candidates(part, context), None) for solver, part in self._sums(problem).values()]
        if all(sums):
            workspace = sum(_factor_bytes(problem)) + max((each.workspace_bytes for each in sums if each), default=0)
            yield Candidate("persistent", workspace, tuple(sums))

    def _bindings(
        self, problem: Problem, context: Context, candidate: Candidate
    ) -> Iterator[tuple[int, Binding, Problem]]:
        chosen: Any = candidate.configuration
        for (position, (solver, part)), own in zip(self._sums(problem).items(), chosen, strict=True):
            yield position, Binding(solver, own, context), part

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        op, specs = _forward(problem)
        others = (binding.sources(part) for _, binding, part in self._bindings(problem, context, candidate))
        own = _source(op, specs[1].shape[1], specs[0].dtype, specs[2].dtype)
        return [own, *(source for sources in others for source in sources)]

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        op, specs = _forward(problem)
        (projected, *running), (weight, *bias), states = op.operands(inputs[: len(specs)])
        mask = running[0] if running else None

        def kernel(name: str, *buffers: Buffer | None) -> Launch:
            addresses = [0 if each is None or not each.nbytes else each.address for each in buffers]
            job = struct.pack(f"{len(addresses)}Q2i", *addresses, *specs[0].shape[:2])
            source = self.sources(problem, context, candidate)[0]
            return self.runner.launcher(source, name, (self._blocks(problem), 1), UNITS * ROWS, job)

        if not isinstance(problem.op, Backward):
            return kernel("forward", projected, weight, bias[0] if bias else None, mask, *states, *outputs)
        rest, found = iter(inputs[len(specs) :]), iter(outputs)
        kept = [next(rest) for _ in range(1 + len(states))]
        arriving = [next(rest) if given else None for given in problem.op.has_grad[: op.result_count]]
        gradients = [next(found) if needed else None for needed in problem.op.needs_grad]
        first, second = _factor_bytes(problem)
        by_products, hidden = workspace.part(0, first), workspace.part(first, second)
        results = gradients[0], by_products, hidden, *op.operands(gradients)[2]
        launches = [kernel("backward", projected, weight, mask, *kept, *arriving, *results)]
        factors: list[Any] = [by_products if first else gradients[0], hidden]
        scratch = workspace.part(first + second, workspace.nbytes - first - second)
        for position, binding, part in self._bindings(problem, context, candidate):
            target: Any = gradients[position]
            launches.append(binding.bind(part, factors[: len(part.inputs)], [target], scratch))
        return in_order(launches)
