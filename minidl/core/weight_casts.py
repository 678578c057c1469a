"""The 16-bit copies of float32 weights that plain mode multiplies by, made for a whole model at once.

A weight keeps its copy while it is unchanged. An optimiser's step makes new ones in one launch, and backward widens all
their gradients in another. A compiled function has its own: see the `derived` pass.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from minidl.core.dispatch import copied_now, note_on_tapes, untaped
from minidl.core.fusing import fused
from minidl.core.op import Call, Gradients, Op
from minidl.core.reordering import adopt_order
from minidl.core.settings import current_scope
from minidl.core.tensor import Tensor, Variable, new_tensor
from minidl.core.trace import tracing
from minidl.ir.dtypes import FLOAT32, DType
from minidl.ir.layout import Order
from minidl.ir.scope import LOW_PRECISION


@dataclass(frozen=True)
class WeightCast(Op):
    """One use of a weight's copy, as a tape knows it. No graph holds this op."""

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        return [outputs[0].astype(FLOAT32)]


@dataclass
class _Copy:
    values: Tensor
    version: int  # Of the weight, when it had these values.
    was_used: bool = False


_CAST = WeightCast()


def narrowed(weight: Tensor, order: Order | None = None) -> Tensor:
    """Return a product's weight as its 16-bit copy, if it should have one. `order` is what the product asks for."""
    settings = current_scope().settings
    dtype = LOW_PRECISION.get(settings.precision)
    if dtype is None or tracing.get() is not None or settings.debug_nans:
        return weight
    if not isinstance(weight, Variable) or weight._spec.dtype != FLOAT32 or weight._exported:
        return weight
    copy, version = weight._narrowed, weight._version
    if copy is None or copy.version != version or copy.values._spec.dtype != dtype:
        if order is not None and len(order) == weight.ndim:
            adopt_order(weight, order, copied_now)
        with untaped():
            copy = weight._narrowed = _Copy(weight.astype(dtype), version)
    copy.was_used, values = True, copy.values
    use = new_tensor(values._spec, values._device, values._buffer)
    note_on_tapes(_CAST, (weight,), (use,))
    return use


def refresh(weights: Iterable[Variable]) -> None:
    """Make new copies of weights that have just changed, if their last ones were used. No tape may be open."""
    wanted = []
    for weight in weights:
        if (copy := weight._narrowed) is not None:
            weight._narrowed = None
            if copy.was_used:
                wanted.append((weight, weight._version, copy.values._spec.dtype))
    copies = converted([weight for weight, _, _ in wanted], [dtype for _, _, dtype in wanted]) if wanted else []
    for (weight, version, _), values in zip(wanted, copies, strict=True):
        weight._narrowed = _Copy(values, version)


@fused
def converted(tensors: Sequence[Tensor], dtypes: Sequence[DType]) -> list[Tensor]:
    """Return each tensor in its type."""
    return [x.astype(dtype) for x, dtype in zip(tensors, dtypes, strict=True)]
