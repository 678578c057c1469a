"""The Tape, which notes op calls and derives gradients from them."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from minidl.core import conversion, shapes
from minidl.core.backprop import Entry, between
from minidl.core.backward_cache import gradients_of
from minidl.core.device import Device
from minidl.core.dispatch import Listener, apply, open_tapes, untaped
from minidl.core.elementwise import convert
from minidl.core.loss_scale import ScaledBackward, restore_if
from minidl.core.movement import Reshape, StopGradient
from minidl.core.op import Call, Gradients, Op
from minidl.core.settings import current_scope
from minidl.core.tensor import Tensor, Variable
from minidl.core.trace import unobserved
from minidl.ir.dtypes import FLOATS
from minidl.ir.scope import Scope
from minidl.support.context import holding
from minidl.support.errors import ArgumentError, DTypeError, ShapeError, StateError

# A tape has thousands of entries, and `map` goes through them several times as fast as a loop does.
_versions_of, _runs_users_code, _precision_of = map(
    operator.attrgetter, ("versions", "op.runs_users_code", "scope.settings.precision")
)


class Origin(NamedTuple):
    """What a gradient was computed from."""

    tensors: frozenset[int]
    versions: tuple[tuple[Variable, int], ...]

    def dependencies(self) -> tuple[int, ...]:
        """The tensors that it is still a function of. It is a constant for a Variable that has changed since."""
        changed = {variable._id for variable, version in self.versions if variable._version != version}
        return tuple(self.tensors - changed)

    def unchanged(self) -> tuple[Variable, ...]:
        return tuple([variable for variable, version in self.versions if variable._version == version])

    @classmethod
    def of(cls, variables: Iterable[Variable], tensors: Iterable[int]) -> Origin:
        """The origin of a gradient of these Variables as they are now, and of the tensors with these numbers."""
        versions = tuple([(x, x._version) for x in variables])
        return cls(frozenset([*tensors, *(x._id for x, _ in versions)]), versions)


@dataclass(frozen=True)
class _Derivative(Op):
    """Ties a gradient to what it came from, on any tape that meets it but did not see it being computed."""

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        raise StateError(
            "this Tape did not record how a gradient was computed. For a second derivative, put both the inner Tape's "
            "block and its `gradients` call inside this one's. To use it as a constant, pass it to stop_gradient."
        )


class Tape:
    """Records the ops inside a `with` block, so that `gradients` can differentiate them.

    Tapes nest. One that is open around another's block and its `gradients` call gives second derivatives.
    """

    def __init__(self) -> None:
        self._entries: list[Entry] | None = []
        self._variables: dict[int, Variable] = {}
        self._seen: set[int] = set()
        self._stopped: set[int] = set()  # The results of stop_gradient.
        self._tied: set[int] = set()  # The gradients of earlier queries that it has met or recorded.
        self._recorded_drops = False  # Whether it has recorded a backward pass through ops that drop values.
        self._models: dict[int, int] = {}  # For each Variable, the identity of the outermost layer that first used it.
        self._assigned: dict[Variable, tuple[Tensor, int]] = {}  # Each statistic's old value, and its version now.

    def __enter__(self) -> Self:
        if self in open_tapes.get():
            raise StateError("this Tape is already open. Nest a new one.")
        open_tapes.set((*open_tapes.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        open_tapes.set(tuple(tape for tape in open_tapes.get() if tape is not self))

    def watch(self, x: Tensor) -> Tensor:
        """Declare an input whose gradient will be asked for, and return it."""
        _require_differentiable(x, "watch")
        self._seen.add(x._id)
        self._stopped.discard(x._id)
        return x

    def _follows(self, x: Tensor) -> bool:
        """Whether a gradient may have to pass through a tensor."""
        if self._entries is None or x.dtype not in FLOATS:
            return False
        return x.trainable if isinstance(x, Variable) else x._id in self._seen and x._id not in self._stopped

    def _note(self, op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor], scope: Scope) -> None:
        entries, seen = self._entries, self._seen
        if entries is None or not (outputs[0]._spec.dtype in FLOATS or any(y.dtype in FLOATS for y in outputs)):
            return
        for x in inputs:
            seen.add(x._id)
            if x._origin is not None:
                self._note_gradient(x, scope)
            elif isinstance(x, Variable) and x._id not in self._variables:
                self._variables[x._id], self._models[x._id] = x, id(scope.layers[0]) if scope.layers else 0
        if isinstance(op, StopGradient):
            self._stopped.add(outputs[0]._id)
        entries.append(entry := Entry.of(op, inputs, outputs, scope))
        seen.update(entry.outputs)

    def _note_gradient(self, x: Tensor, scope: Scope) -> None:
        """Make it an error to differentiate a gradient by what it came from, which would count it as a constant."""
        if self._entries is not None and x._origin is not None and x._id not in self._tied:
            self._tied.add(x._id)
            for variable in x._origin.unchanged():
                if variable._id not in self._variables:
                    self._variables[variable._id], self._models[variable._id] = variable, 0
            sources = x._origin.dependencies()
            self._entries.append(Entry(_Derivative(), sources, (x._id,), (), {}, (), scope))

    def _note_assignment(self, variable: Variable) -> None:
        """Keep the value of a statistic that an fp16 forward pass is about to change, in case the step overflows."""
        if current_scope().settings.precision == "fp16" and not variable._is_parameter:
            with untaped():
                old = self._assigned[variable][0] if variable in self._assigned else convert(variable, variable.dtype)
            self._assigned[variable] = old, variable._version + 1

    def _undo_assignments(self, scale: ScaledBackward, overflowed: Tensor, recorders: Sequence[Tape]) -> None:
        """Undo the forward pass's assignments if it overflowed, and let the optimiser do so if its step is skipped."""
        before = {x: old for x, (old, version) in self._assigned.items() if x._version == version}
        restore_if(overflowed, list(before.items()))
        for variable in before:
            for tape in (self, *recorders):
                if variable in tape._assigned:
                    tape._assigned[variable] = tape._assigned[variable][0], variable._version
        scale.remember(before)

    def _scaling(self, targets: Sequence[Tensor], device: Device) -> ScaledBackward:
        """The loss scaling of the models that get gradients or, if only inputs do, of all that were used."""
        parameters = [x for x in self._variables.values() if x._is_parameter]
        wanted = {x._id for x in targets}
        own = [x for x in parameters if x._id in wanted] or parameters
        return ScaledBackward({x: self._models[x._id] for x in own}, device)

    def gradients(
        self, y: Tensor, wrt: Iterable[Tensor] | None = None, seed: Any = None, *, keep: bool = False
    ) -> dict[Tensor, Tensor]:
        """The gradient of `y`, keyed by each trainable Variable that it depends on, or by each item of `wrt`.

        `wrt` lists Variables, watched inputs or intermediate results; one that `y` does not depend on gets zeros.
        `seed` is the gradient of `y` itself, needed unless `y` is one number. `keep=True` allows another query,
        which may differentiate this one's result if both are made inside the block.
        """
        _require_differentiable(y, "gradients")
        if seed is None and y.size != 1:
            raise ShapeError(f"gradients needs one number, but got shape {y.shape}. Take its mean, or pass seed=.")
        self._note_gradient(y, current_scope())
        if y._id not in self._seen and y._origin is None and self._entries is not None:
            raise StateError("this tensor was not computed under this Tape. Compute it inside the `with` block.")
        if wrt is None:
            return self._backward([(y, seed)], self._trainable(), keep, zeros=False)
        if not isinstance(wrt, Iterable):
            raise ArgumentError(f"wrt lists tensors, such as model.parameters(), but got {type(wrt).__name__}.")
        targets = [wrt] if isinstance(wrt, Tensor) else list(wrt)
        for x in targets:
            _require_differentiable(x, "wrt")
            if x._id not in self._seen and not isinstance(x, Variable):
                raise StateError(f"wrt lists a {x._spec} tensor that this Tape never saw. Use it inside the block.")
        return self._backward([(y, seed)], targets, keep, zeros=True)

    def _drops_values(self) -> bool:
        return any(entry.op.drops_values(False, *entry.specs) for entry in self._entries or ())

    def _has_recorded(self, entries: Iterable[Entry]) -> bool:
        """Whether it has noted all these calls. If not, it would take what their gradient rules read for constants."""
        return self._entries is not None and {entry.outputs for entry in self._entries}.issuperset(
            entry.outputs for entry in entries
        )

    def _listeners(self, sources: set[int], keep: bool) -> list[Listener]:
        """Return the open tapes that record a backward pass through the calls which made these tensors."""
        found = [tape for tape in open_tapes.get() if keep or tape is not self]
        forward = [entry for entry in self._entries or () if not sources.isdisjoint(entry.outputs)] if found else []
        return [tape for tape in found if not isinstance(tape, Tape) or tape._has_recorded(forward)]

    def _trainable(self) -> list[Tensor]:
        return [variable for variable in self._variables.values() if variable.trainable]

    def _backward(
        self, seeds: Sequence[tuple[Tensor, Any]], targets: Sequence[Tensor], keep: bool, zeros: bool
    ) -> dict[Tensor, Tensor]:
        """Return the targets' gradients from those of the seeds. With `zeros`, a target that none reaches has zeros."""
        if self._entries is None:
            raise StateError("this Tape has already given its gradients. Pass keep=True to ask it more than once.")
        entries, wanted, sources = between(self._entries, {x._id for x in targets}, {y._id for y, _ in seeds})
        _require_unchanged(entries)
        listeners = self._listeners(sources, keep)
        recorders = [tape for tape in listeners if isinstance(tape, Tape)]
        # A gradient rule's own ops do not show what the forward pass dropped, so a second pass guards all its products.
        guards_all = self._recorded_drops
        for tape in recorders:
            tape._recorded_drops |= self._recorded_drops or any(map(_may_drop, entries))
        is_pure = not any(map(_runs_users_code, entries))
        with holding(open_tapes, tuple(listeners)), unobserved(is_pure):
            starts = [(y, _seed_for(y, seed)) for y, seed in seeds]
            is_scaled = all(g is None for _, g in seeds) and "fp16" in map(_precision_of, entries)
            scale = self._scaling([x for x in targets if x._id in sources], seeds[0][0].device) if is_scaled else None
            scaled = [(y._id, scale.scaled(seed) if scale else seed) for y, seed in starts]
            if not keep:
                self._entries = None
            found = gradients_of(entries, scaled, wanted, [x._id for x in targets], guards_all, is_pure)
            results = {
                x: found[x._id] if x._id in found else shapes.zeros(x, x) for x in targets if zeros or x._id in found
            }
            if scale and results:
                results = scale.unscaled(results)
                with untaped():
                    self._undo_assignments(scale, scale.learn_from(results), recorders)
            given = {seed._id for _, seed in starts}  # A seed that came through unchanged is still the caller's.
            results = {x: apply(Reshape(g.shape), g)[0] if g._id in given else g for x, g in results.items()}
        origin = Origin.of([x for x in self._variables.values() if x._id in sources], sources | given)
        for gradient in results.values():
            gradient._origin = origin
        for tape in recorders:
            tape._tied.update(gradient._id for gradient in results.values())
        return results


def _require_unchanged(entries: Sequence[Entry]) -> None:
    for entry in filter(_versions_of, entries):
        for variable, version in entry.versions:
            if variable._version != version:
                error = StateError(
                    "a Variable that backward needs has changed since the forward pass. "
                    "Take the gradients before updating, loading or moving the weights."
                )
                error.where = entry.scope.where
                raise error


def _may_drop(entry: Entry) -> bool:
    return entry.op.drops_values(False, *entry.specs) or entry.op.drops_infinities()


def _require_differentiable(x: object, what: str) -> None:
    if not isinstance(x, Tensor):
        raise ArgumentError(f"{what} takes a Tensor, but got {type(x).__name__}. Make one with md.tensor first.")
    if x.dtype not in FLOATS:
        raise DTypeError(f"only floats have gradients, but {what} got {x.dtype}.")


def _seed_for(y: Tensor, seed: Any) -> Tensor:
    if seed is None:
        return shapes.full(y.shape, 1, y.dtype, y._device)
    _, tensor = conversion.operands(y, seed)
    if tensor.shape != y.shape:
        raise ShapeError(f"the gradient of an output of shape {y.shape} has that shape too, but got {tensor.shape}.")
    return tensor.astype(y.dtype)
