"""The tensors that the function of a loop or a branch leaves in Python's objects.

That function is traced, on tensors without values. If any of those outlives the call, a second call shows which of
three kinds it is:

- A *cache*, such as a table that a layer makes on first use. It is computed outside, and so gets its values.
- *State*, such as `self.hidden = self.hidden + x`. The loop would not pass it from step to step, so it is refused.
- One that no later step reads, such as attention weights kept for a plot. It stays without values.
"""

import operator
import weakref
from collections.abc import Callable
from typing import Any

from minidl.core import conversion
from minidl.core.dispatch import open_tapes
from minidl.core.subgraph import SubgraphTrace
from minidl.core.tensor import Tensor
from minidl.core.trace import tracing
from minidl.support import tree
from minidl.support.callers import users_line
from minidl.support.context import holding
from minidl.support.errors import TraceError


def call_watched(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the function of a loop or a branch. Give values to the tensors that it caches, and refuse any state."""
    trace = tracing.get()
    if not isinstance(trace, SubgraphTrace):
        return function(*arguments)
    # Arguments and results are handed over as twins, so that only the function can keep a watched tensor alive.
    trace.watched = watched = list[weakref.ref[Tensor]]()
    result = _twins(function(*_twins(arguments, trace, watched)), trace, [])
    own = {x._id for x in trace.random_state or ()}
    if any(x is not None and x._id not in own for x in map(operator.call, watched)):
        read_again = _read_by_another_call(function, arguments, trace)
        # A tensor that the second call has read and then replaced is no longer alive.
        kept = [x for each in watched if (x := each()) is not None and x._id in read_again]
        if len({x._id for x in kept}) < len(read_again) or not _compute_outside(kept, trace):
            raise TraceError(
                f"the function that {users_line()} gives to {trace.name} keeps a tensor in an attribute, a list or the "
                "like, and reads it at its next call. Its Python does not run at each step, so return that tensor and "
                "pass it in again, as a carry is, or keep it in an md.Variable and assign to that."
            )
    return result


def _twins(value: Any, trace: SubgraphTrace, watched: list[weakref.ref[Tensor]]) -> Any:
    """Return a structure with a new object for each of the trace's tensors, and add those to `watched`."""

    def twin(x: Tensor) -> Tensor:
        watched.append(weakref.ref(copy := x._copy_as(Tensor)))
        return copy

    return tree.replace_leaves(value, lambda x: type(x) is Tensor and x._trace is trace, twin)


def _read_by_another_call(function: Callable[..., Any], arguments: Any, trace: SubgraphTrace) -> set[int]:
    """Call the function again, with new stand-ins, and return the numbers of the first call's tensors that it reads."""
    trial = SubgraphTrace(trace.name)
    stand_ins = tree.replace_leaves(arguments, lambda x: type(x) is Tensor and x._trace is trace, trial.stand_in)
    trial.record(lambda: [y for y in tree.leaves_of(function(*stand_ins)) if isinstance(y, Tensor)])
    read = [*trial.graph.constants.values()]
    trial.graph.constants.clear()
    return {x._id for x in read if isinstance(x, Tensor) and x._trace is trace}


def _compute_outside(kept: list[Tensor], trace: SubgraphTrace) -> bool:
    """Give tensors the values that they have outside the trace, and return whether those are the same at every step."""
    if not kept:
        return True
    with holding(tracing, trace.outer), holding(open_tapes, trace.outer_tapes):
        outside = trace.captures()
        for variable in trace.graph.writes:
            del outside[trace.graph.reads[variable]]
        body = trace.subgraph([*outside], [trace.value_of(x) for x in kept])
        sources = [*body.needed.difference(*(node.outputs for node in body.nodes))]
        if not outside.keys() >= {*sources}:
            return False
        inputs = [conversion.placed(outside[x], trace.device, None) for x in sources]
        for x, computed in zip(kept, body.giving(body.outputs, sources)(inputs, trace.device), strict=True):
            x._become(computed._converted(x.dtype))  # The copy is a Tensor of its own, whatever it was computed from.
            if trace.outer is not None and trace.outer.watched is not None:
                trace.outer.watched.append(weakref.ref(x))
    return True
