"""Looking at values that are in the host's memory, to leave out work that they do not need."""

from __future__ import annotations

import functools
from typing import Any

from minidl.core.conversion import as_array
from minidl.core.movement import Broadcast, Concatenate, Reshape, Slice, Transpose
from minidl.core.tensor import Tensor, Variable
from minidl.core.trace import Trace, tracing
from minidl.ir.graph import Value

_REARRANGING = (Reshape, Transpose, Broadcast, Slice, Concatenate)


def may_hold(values: Any, number: float, *, on_gpu: bool = True) -> bool:
    """Whether an array or a tensor may hold a number. `on_gpu` is the answer where a look would wait for a GPU.

    A compiled function that is told no about an argument is traced again for the first call at which it is yes.
    """
    if not isinstance(values, Tensor):
        return bool((as_array(values) == number).any())
    if trace := tracing.get():
        if isinstance(values, Variable):
            return True
        if values._value is not None:
            return _traced_may_hold(trace, values._value, number, on_gpu)
    device = values.device
    return may_hold(device.read(values._storage, values._spec), number) if device.on_host else on_gpu


def _traced_may_hold(trace: Trace, value: Value, number: float, on_gpu: bool) -> bool:
    """Look at the arguments and constants that a value rearranges. One that is computed may hold anything."""
    holds = functools.partial(may_hold, number=number, on_gpu=on_gpu)
    sources = {value}
    for node in reversed(trace.graph.nodes):
        if isinstance(node.op, _REARRANGING) and node.outputs[0] in sources:
            sources = sources - set(node.outputs) | set(node.inputs)
    known = trace.examples | trace.graph.constants
    if any(source not in known or holds(known[source]) for source in sources):
        return True
    trace.exclusions += [(source, holds) for source in sources if source in trace.examples]
    return False
