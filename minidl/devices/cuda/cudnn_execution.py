"""Shortcuts to building and running a plan of cuDNN's. They are the only use of its frontend's private parts.

The frontend's `execute_plan_at_index` looks through all of a graph's plans and describes each operand anew, which takes
several times as long as the launch, and it has no way to do that once. So a call goes to the compiled function beneath
it. A frontend that lacks either shortcut is used the slow way, and tests/devices/cuda/test_cudnn.py then fails.
"""

from collections.abc import Callable
from typing import Any, Protocol

Execution = Callable[[dict[int, int], int], None]  # It takes each tensor's address, by its uid, and the workspace's.
_NO_OVERRIDES = (None,) * 4  # Of the uids, the shapes, the strides and the workspace's size.


class Owner(Protocol):
    """The one holder of a graph, which frees it at exit. A launch may outlive that, so it holds only the owner."""

    graph: Any
    handle: Any


def forgo_heuristics(owner: Owner) -> None:
    """Keep the frontend from asking the heuristics, which it does even to build a plan that it was given by name."""
    owner.graph._cpp_plans_created = True


def direct_execution(owner: Owner, position: int) -> Execution | None:
    """Return the quick way to run a plan that has been built, unless the plan is one of the frontend's own."""
    try:
        graph = owner.graph
        plan = graph._materialize_backend_plan(position)
        if graph._engine_for(plan) is not None or plan.cpp_index is None or graph._data_bindings:
            return None
        index, backend, _ = plan.cpp_index, owner.handle.backend_handle, graph._lowered_graph._execute_plan_at_index
    except (AttributeError, TypeError):
        return None

    def run(addresses: dict[int, int], workspace: int) -> None:
        owner.graph._lowered_graph._execute_plan_at_index(addresses, workspace, index, backend, *_NO_OVERRIDES)

    return run


def execution(owner: Owner, position: int) -> Execution:
    """Return a function that runs a plan that has been built. The GPU must be the calling thread's."""
    return direct_execution(owner, position) or (
        lambda addresses, workspace: owner.graph.execute_plan_at_index(addresses, workspace, position, owner.handle)
    )
