"""Backpropagation: from the op calls that a tape has noted to gradients, through rules or decompositions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from minidl.core import shapes
from minidl.core.dispatch import apply, open_tapes, reordered
from minidl.core.dropped_values import NOTHING, Selection, concerns
from minidl.core.elementwise import compute
from minidl.core.movement import Reshape, StopGradient
from minidl.core.op import Call, Gradients, Op
from minidl.core.reductions import sum_to
from minidl.core.settings import current_scope, in_scope
from minidl.core.tensor import Tensor, Variable
from minidl.core.trace import tracing
from minidl.core.weight_casts import WeightCast, converted
from minidl.ir.dtypes import FLOAT32, FLOATS, DType, widened
from minidl.ir.scope import Scope
from minidl.ir.spec import Spec
from minidl.support.context import holding
from minidl.support.errors import MinidlError


class Entry(NamedTuple):
    """One call that a tape has noted. It names tensors by number.

    It so keeps alive only those that its gradient reads.
    """

    op: Op
    inputs: tuple[int | None, ...]  # None where there can be no gradient
    outputs: tuple[int, ...]
    specs: tuple[Spec, ...]
    saved: dict[int, Tensor]
    versions: tuple[tuple[Variable, int], ...]
    scope: Scope

    @classmethod
    def of(cls, op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor], scope: Scope) -> Entry:
        specs, numbers, saved, versions = [], [], {}, []
        for x in inputs:
            specs.append(spec := x._spec)
            numbers.append(x._id if spec.dtype in FLOATS else None)
        if positions := op.saves(*specs):
            tensors = [*inputs, *outputs]
            if op.output_serves_as_input and outputs[0]._buffer is not None:
                tensors[0] = outputs[0]  # The next op usually keeps it anyway. In a trace, the compiler chooses.
            for position in positions:
                x = saved[position] = tensors[position]
                if isinstance(x, Variable):
                    versions.append((x, x._version))
        results = (outputs[0]._id,) if len(outputs) == 1 else tuple([y._id for y in outputs])
        return tuple.__new__(cls, (op, tuple(numbers), results, tuple(specs), saved, tuple(versions), scope))


def between(entries: Sequence[Entry], sources: set[int], sinks: set[int]) -> tuple[list[Entry], set[int], set[int]]:
    """Return the entries that carry a gradient from a sink to a source.

    With them come the sources and what those entries compute from them, and the sinks and all that they depend on.
    """
    upstream: set[Any] = set(sinks)
    reaching = []
    for entry in reversed(entries):
        if not upstream.isdisjoint(entry.outputs) and not isinstance(entry.op, StopGradient):
            upstream.update(entry.inputs)
            reaching.append(entry)
    upstream.discard(None)
    downstream, needed = set(sources), []
    for entry in reversed(reaching):
        if not downstream.isdisjoint(entry.inputs):
            downstream.update(entry.outputs)
            needed.append(entry)
    return needed, downstream, upstream


class GradientSums:
    """Each tensor's gradient, as the sum of those from its uses so far.

    In plain mode the latest sum of two terms waits, as the next gradient rule may be able to take it into its kernel.
    """

    def __init__(self) -> None:
        self._totals: dict[int, Tensor] = {}
        self._dtypes: dict[int, DType] = {}  # Of the gradients that have had more than one term.
        self._waiting: dict[int, Tensor] = {}  # At most one second term.
        self._may_wait = tracing.get() is None and not open_tapes.get() and not current_scope().settings.debug_nans

    def __contains__(self, number: int) -> bool:
        return number in self._totals

    def add(self, number: int, gradient: Tensor) -> None:
        if number not in self._totals:
            self._totals[number] = gradient
            return
        self.settle()
        self._waiting[number] = gradient
        if number in self._dtypes or not self._may_wait:
            self.settle()

    def settle(self) -> None:
        """Add the term that waits. Two of 16 bits are rounded once in any case, but a longer sum is kept in 32."""
        if self._waiting:
            number, term = self._waiting.popitem()
            total = self._totals[number]
            dtype = widened(total.dtype) if number in self._dtypes else None
            self._totals[number] = total = compute(lambda a, b: a + b, total, term, dtype=dtype)
            self._dtypes.setdefault(number, total.dtype)

    def take_waiting(self, number: int) -> Tensor | None:
        """Return a gradient's second term if it has yet to be added. Its `total` is then the first."""
        return self._waiting.pop(number, None)

    def total(self, number: int, keep: bool = True) -> Tensor:
        if number in self._waiting:
            self.settle()
        total = self._totals[number] if keep else self._totals.pop(number)
        return total.astype(self._dtypes[number]) if number in self._dtypes else total


def propagate(
    entries: list[Entry], sums: GradientSums, selection: Selection, wanted: set[int], targets: set[int]
) -> None:
    """Walk the entries backwards, letting go of each one's tensors as soon as it is done."""
    narrow: dict[int, Tensor] = {}  # The gradients of weights' 16-bit copies, which are widened together at the end.
    while entries:
        op, inputs, outputs, specs, saved, _, scope = entries.pop()
        takes_sum = bool(saved) and len(outputs) == 1 and outputs[0] not in targets and _is_pointwise(op)
        second_term = sums.take_waiting(outputs[0]) if takes_sum else None
        arriving, dropped = list[Tensor | None](), None
        for y in outputs:
            arriving.append(sums.total(y, keep=y in targets) if y in sums else None)
            if arriving[-1] is not None:
                dropped = max(selection.dropped_from(y), dropped or NOTHING)
        if dropped is None:
            continue
        if type(op) is WeightCast and inputs[0] is not None and arriving[0] is not None and inputs[0] not in narrow:
            narrow[inputs[0]] = arriving[0]
            continue
        sums.settle()
        call = Call(specs, saved, tuple(map(wanted.__contains__, inputs)), concerns(dropped, op, specs))
        try:
            with in_scope(scope):
                gradients, uses = input_gradients(op, call, arriving, second_term), []
                for position, (number, gradient) in enumerate(zip(inputs, gradients, strict=True)):
                    if gradient is not None and number in wanted:
                        spec = specs[position]
                        sums.add(number, gradient if gradient._spec.shape == spec.shape else sum_to(gradient, spec))
                        uses.append((number, position))
        except MinidlError as error:
            error.where = error.where or scope.where
            raise
        selection.note_uses(uses, op, specs, dropped, outputs[0])
    for number, gradient in zip(narrow, converted(list(narrow.values()), [FLOAT32] * len(narrow)), strict=True):
        sums.add(number, gradient)


def _is_pointwise(op: Op) -> bool:
    """Whether it is an elementwise op of minidl's. One that only tapes know has no family."""
    return getattr(op, "family", None) == "elementwise" and not op.runs_users_code


def input_gradients(op: Op, call: Call, arriving: Gradients, second_term: Tensor | None = None) -> Gradients:
    """Return the gradients of a call's inputs: by the op's rule or, if that is to be fused, as one `Backward`.

    A `second_term` has yet to be added to the gradient of the op's only output.
    """
    if op.contraction and arriving[0] is not None:
        # Both inputs' gradients take it as an operand, and would each copy it if it lay otherwise.
        arriving = [reordered(arriving[0], op.operand_order(0, arriving[0]._spec))]
    # A trace fuses any rule, and a tape that records this pass needs the rule's own ops.
    is_plain = tracing.get() is None and not open_tapes.get()
    if not (op.has_decomposition or second_term is not None or (is_plain and op.fuses_gradient(call))):
        return op.gradient(call, *arriving)
    if op.collective:  # It takes its turn among the ranks' exchanges now, so it cannot wait in a node.
        return _by_rule_or_decomposition(op, call, arriving)
    given = tuple([g is not None for g in arriving])
    backward = Backward(op, call.specs, tuple(call.saved), given, call.needs_grad, call.selected)
    inputs = [*call.saved.values(), *[g for g in arriving if g is not None]]
    found = iter(apply(backward, *inputs) if second_term is None else apply(_OfSum(backward), *inputs, second_term))
    return [next(found) if needed else None for needed in call.needs_grad]


@dataclass(frozen=True)
class Backward(Op):
    """The whole gradient of an op with a decomposition, as one op that a solver may claim.

    Its inputs are the tensors that `forward` saves, and then the gradients of those outputs that have one. Its outputs
    are the gradients of the inputs that need one. Its own derivative comes from its decomposition.
    """

    forward: Op
    specs: tuple[Spec, ...]  # Of the forward op's inputs.
    saved: tuple[int, ...]  # The positions of the saved tensors, among those inputs and then the outputs.
    has_grad: tuple[bool, ...]  # For each of the forward op's outputs.
    needs_grad: tuple[bool, ...]  # For each of its inputs.
    selected: bool  # See `Call`.

    @property
    def name(self) -> str:
        return f"{self.forward.name}Backward"

    @property
    def family(self) -> str:  # type: ignore[override]
        return self.forward.family

    @property
    def takes_strided_rows(self) -> bool:  # type: ignore[override]
        return self.forward.takes_strided_rows

    @property
    def runs_fused(self) -> bool:  # type: ignore[override]
        return self.forward.runs_fused

    @property
    def is_tuned(self) -> bool:
        return self.forward.is_tuned and self.forward.has_decomposition

    @property
    def runs_users_code(self) -> bool:
        return self.forward.runs_users_code

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        needed = itertools.compress(self.specs, self.needs_grad)
        return tuple([_with_dense_rows(x) if self.takes_strided_rows else Spec(x.shape, x.dtype) for x in needed])

    def operations(self, *inputs: Spec) -> int:
        return 2 * self.forward.operations(*self.specs)

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        call = Call(self.specs, dict(zip(self.saved, inputs, strict=False)), self.needs_grad, self.selected)
        given = iter(inputs[len(self.saved) :])
        found = _by_rule_or_decomposition(self.forward, call, [next(given) if has else None for has in self.has_grad])
        return [
            shapes.zeros(spec, inputs[-1]) if gradient is None else sum_to(gradient, spec)
            for gradient, spec, needed in zip(found, self.specs, self.needs_grad, strict=True)
            if needed
        ]


def _with_dense_rows(x: Spec) -> Spec:
    """Return the dense spec that lies like `x`, except that its last axis is innermost."""
    return x.in_order(tuple(sorted(x.order, key=lambda axis: axis == len(x.shape) - 1)))


@dataclass(frozen=True)
class _OfSum(Op):
    """A pointwise op's `Backward` whose last input comes as two terms, so that their sum is never stored."""

    family = "elementwise"
    backward: Backward

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return self.backward.infer(*inputs[:-1])

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self.backward.decompose(*inputs[:-2], inputs[-2] + inputs[-1])


def _by_rule_or_decomposition(op: Op, call: Call, arriving: Gradients) -> Gradients:
    if op.derives_gradient or any(g is not None for g in arriving[op.result_count :]):
        return _derived_gradients(op, call, arriving)
    return op.gradient(call, *arriving[: op.result_count])


class _Entries(list[Entry]):
    """The tape on which a decomposition is noted."""

    def _note(self, op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor], scope: Scope) -> None:
        self.append(Entry.of(op, inputs, outputs, scope))

    def _note_assignment(self, variable: Variable) -> None:
        """Nothing is undone here."""

    def _follows(self, tensor: Tensor) -> bool:
        return tensor.dtype in FLOATS


def _derived_gradients(op: Op, call: Call, arriving: Gradients) -> Gradients:
    """Return the inputs' gradients by running the decomposition again and differentiating its ops.

    In a compiled function the second run costs nothing, as equal nodes are computed once. Open tapes note all of this.
    """
    beside = next(g for g in arriving if g is not None)
    inputs = [call.saved[n] if n in call.saved else shapes.zeros(spec, beside) for n, spec in enumerate(call.specs)]
    return pull_back(op.decompose, inputs, call.needs_grad, arriving, call.selected)


def pull_back(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    needs_grad: Sequence[bool],
    arriving: Gradients,
    selected: bool,
) -> Gradients:
    """Call a function, and return its inputs' gradients from those of its outputs. For `selected`, see `Call`."""
    # A reshape gives each input an identity of its own, in case one tensor was passed twice.
    inputs, noted = [apply(Reshape(x.shape), x)[0] for x in inputs], _Entries()
    with holding(open_tapes, (*open_tapes.get(), noted)):
        outputs = function(*inputs)
    sums, sinks = GradientSums(), []
    for y, gradient in zip(outputs, arriving, strict=True):
        if gradient is not None:
            sums.add(y._id, gradient)
            sinks.append(y._id)
    sources = {x._id for x, needed in zip(inputs, needs_grad, strict=True) if needed}
    entries, wanted, _ = between(noted, sources, set(sinks))
    noted.clear()
    propagate(entries, sums, Selection([] if selected else sinks), wanted, sources)
    return [sums.total(x._id) if x._id in sums else None for x in inputs]
