"""A launch of cuDNN's must not hold its graph, or the frontend prints a page about leaks when the interpreter ends."""

import weakref
from types import SimpleNamespace

import pytest

from minidl.devices.cuda.cudnn_execution import execution


@pytest.mark.parametrize("has_private_parts", [True, False])
def test_an_execution_runs_its_plan_and_lets_the_owner_free_the_graph(has_private_parts):
    calls = []

    class Graph:
        def execute_plan_at_index(self, *arguments):
            calls.append(("public", *arguments[:3]))

    owner = SimpleNamespace(graph=Graph(), handle=SimpleNamespace(backend_handle=9))
    if has_private_parts:
        vars(owner.graph).update(
            _materialize_backend_plan=lambda position: SimpleNamespace(cpp_index=position + 1),
            _engine_for=lambda plan: None,
            _data_bindings={},
            _lowered_graph=SimpleNamespace(_execute_plan_at_index=lambda *given: calls.append(("direct", *given[:3]))),
        )
    run, graph = execution(owner, 2), weakref.ref(owner.graph)
    run({1: 4096}, 8192)
    assert calls == [("direct", {1: 4096}, 8192, 3) if has_private_parts else ("public", {1: 4096}, 8192, 2)]
    del owner.graph
    assert graph() is None
