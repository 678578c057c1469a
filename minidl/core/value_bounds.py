"""What the host can tell of a tensor's values without waiting for a GPU, to leave out work that they do not need."""

from __future__ import annotations

import functools
from typing import Any

from minidl.core.conversion import as_array
from minidl.core.op import Op
from minidl.core.recording import spoil_recording
from minidl.core.tensor import Tensor, Variable
from minidl.core.trace import Trace, tracing
from minidl.ir import bounds
from minidl.ir.dtypes import DType
from minidl.ir.graph import Value

Casts = tuple[DType, ...]


def may_hold(values: Any, number: float) -> bool:
    """Return False if an array or a tensor is known not to hold a number.

    A compiled function that is told so about an argument is traced again for the first call at which it is not true.
    """
    if isinstance(values, Tensor) and (trace := tracing.get()):
        if isinstance(values, Variable):
            return True
        if values._value is not None:
            return _traced_may_hold(trace, values._value, number)
    spoil_recording()
    return _may_hold_after((), number, values)


def _may_hold_after(casts: Casts, number: float, values: Any) -> bool:
    """Whether values that exist may hold a number once they have been converted to each of these types in turn."""
    if not isinstance(values, Tensor):
        known = bounds.of_array(as_array(values))
    elif values._bounds is not None:
        known = values._bounds
    elif values.device.on_host:
        known = bounds.of_array(values.device.read(values._storage, values._spec))
    else:
        known = bounds.of_dtype(values.dtype)
    for dtype in casts:
        known = known.cast(dtype)
    return known.includes(number)


def _traced_may_hold(trace: Trace, value: Value, number: float) -> bool:
    """Look at the arguments and constants from which a value is copied. One that is computed may hold anything."""
    sources: dict[Value, set[Casts]] = {value: {()}}
    for node in reversed(trace.graph.nodes):
        if isinstance(node.op, Op) and node.outputs[0] in sources:
            dtype = node.outputs[0].spec.dtype
            copied = [node.inputs[position] for position in node.op.copies(*(x.spec for x in node.inputs))]
            later = sources.pop(node.outputs[0]) if copied else set()
            for x in copied:
                sources.setdefault(x, set()).update(c if x.spec.dtype == dtype else (dtype, *c) for c in later)
    known, exclusions = trace.examples | trace.graph.constants, []
    for source, ways in sources.items():
        for casts in ways:
            holds = functools.partial(_may_hold_after, casts, number)
            if source not in known or holds(known[source]):
                return True
            if source in trace.examples:
                exclusions.append((source, holds))
    trace.exclusions += exclusions
    return False
