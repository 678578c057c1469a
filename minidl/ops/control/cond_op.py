"""Cond, which runs one of two functions. Its gradient is another Cond."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from minidl.core import random, shapes
from minidl.core.backprop import pull_back
from minidl.core.op import Call, Gradients
from minidl.core.subgraph import Control, Operand, Subgraph, SubgraphTrace, saved_inputs
from minidl.core.tensor import Tensor
from minidl.ir.graph import Value
from minidl.ir.spec import Spec

Branch = Callable[[], Sequence[Tensor]]


@dataclass(frozen=True)
class Cond(Control):
    """From a bool, and the inputs that both subgraphs take, to the outputs of the one that it chooses."""

    if_true: Subgraph
    if_false: Subgraph

    @property
    def subgraphs(self) -> Sequence[Subgraph]:
        return self.if_true, self.if_false

    @property
    def dense_operands(self) -> int:
        return 1

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return tuple(Spec(y.spec.shape, y.spec.dtype) for y in self.if_true.outputs)

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return range(len(inputs))

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        """Return the gradients through the branch that was taken, which runs again, as nothing of it is kept."""
        predicate, needs_grad = call.saved[0], call.needs_grad[1:]
        inputs = list(saved_inputs(call, self.if_true.inputs, predicate, 1).values())

        def gradients_of(branch: Subgraph) -> list[Tensor]:
            found = pull_back(lambda *xs: branch(xs, predicate._device), inputs, needs_grad, outputs, call.selected)
            pairs = zip(inputs, found, needs_grad, strict=True)
            return [shapes.zeros(x, predicate) if g is None else g for x, g, needed in pairs if needed]

        found = iter(cond_tensors(predicate, lambda: gradients_of(self.if_true), lambda: gradients_of(self.if_false)))
        return [None, *(next(found) if needed else None for needed in needs_grad)]

    def trimmed(self, used: Collection[int]) -> tuple[Cond, list[int], list[int]]:
        outputs = sorted(used)
        branches = [each.giving([each.outputs[n] for n in outputs]) for each in self.subgraphs]
        inputs = [n for n, x in enumerate(self.if_true.inputs) if any(x in each.needed for each in branches)]
        op = Cond(*(each.giving(each.outputs, [each.inputs[n] for n in inputs]) for each in branches))
        return op, [0, *(n + 1 for n in inputs)], outputs


def cond_tensors(
    predicate: Operand,
    if_true: Branch,
    if_false: Branch,
    reconcile: Callable[[Sequence[Spec], Sequence[Spec]], Sequence[Spec]] = lambda first, second: first,
) -> list[Tensor]:
    """Return the results of the function that a bool chooses. Each is called once, under a trace.

    `reconcile` gives the results' specs from those of both functions. The Variables that either assigns to are further
    results, and as many random draws are taken as the greedier one needs.
    """
    trace = SubgraphTrace("md.cond")
    trace.stand_in(predicate)  # This tells it the device.
    results, writes, draws = [], [], 0
    for branch in (if_true, if_false):
        trace.graph.writes, trace.draws = {}, 0
        results.append(trace.record(branch))
        writes.append({variable: trace.read(variable) for variable in trace.graph.writes})
        draws = max(draws, trace.draws)
    specs = reconcile(*([y.spec for y in each] for each in results))
    written, device = [*(writes[0] | writes[1])], trace.device
    branches = []
    for own, assigned in zip(results, writes, strict=True):
        outputs = [_cast(trace, y, spec) for y, spec in zip(own, specs, strict=True)]
        branches.append([*outputs, *(assigned.get(variable, trace.graph.reads[variable]) for variable in written)])
    outside = trace.captures()
    if trace.random_state is not None:
        outside |= zip(map(trace.value_of, trace.random_state), random.next_draw(device, draws), strict=True)
    subgraphs = [trace.subgraph([*outside], each) for each in branches]
    inputs = [x for x in outside if any(x in each.needed for each in subgraphs)]
    op = Cond(*(each.giving(each.outputs, inputs) for each in subgraphs))
    found = op.apply_to([predicate, *(outside[x] for x in inputs)], device) if branches[0] else ()
    for variable, value in zip(written, found[len(specs) :], strict=True):
        trace.assign(variable, value)
    return list(found[: len(specs)])


def _cast(trace: SubgraphTrace, y: Value, spec: Spec) -> Value:
    if y.spec.dtype == spec.dtype:
        return y
    return trace.record(lambda: [Tensor._traced(trace, y, trace.device).astype(spec.dtype)])[0]
