"""Placement: an engine and an algorithm for every node that has work to do."""

from dataclasses import replace
from typing import NamedTuple

from minidl.codegen.fused import ProductNest
from minidl.core.device import Device
from minidl.ir.graph import Graph, Node
from minidl.ir.operation import Choice
from minidl.ir.scope import Scope
from minidl.support.errors import UnavailableError


class Placed(NamedTuple):
    """A node, with how it is run."""

    node: Node
    choice: Choice

    def by_scope(self) -> list[tuple[Scope, Choice]]:
        """Return the choice with the node's scope or, for each product inside a fused kernel, as that product's."""
        node, choice = self
        if not isinstance(node.op, ProductNest):
            return [(node.scope, choice)]
        products = zip(node.scopes, node.op.products(*choice.problem.inputs), strict=False)
        return [(scope, replace(choice, problem=product)) for scope, product in products]


def leaner(launches: list[Placed], device: Device) -> list[Placed] | None:
    """Return the same launches with the largest workspace of a contraction halved, or None if that cannot be done."""
    free = [p for p in launches if p.node.op.contraction and not p.node.scope.settings.deterministic]
    if not (largest := max((choice.workspace_bytes for _, choice in free), default=0)):
        return None
    try:
        scopes = {node: node.scope.short_of_memory(largest) for node, _ in free}
        return [Placed(n, device.choose(c.problem, scopes[n]) if n in scopes else c) for n, c in launches]
    except UnavailableError:
        return None


def place(graph: Graph, device: Device, will_run: bool) -> list[Placed]:
    """Give each node the best engine that its own scope allows. The choice records why others were passed over.

    Contractions are chosen last, so that the other kernels compile while a library plans them.
    """
    nodes = [node for node in graph.nodes if not node.is_view and any(value.spec.size for value in node.outputs)]
    choices: dict[int, Choice] = {}
    for number, node in sorted(enumerate(nodes), key=lambda each: each[1].op.contraction):
        with node.scope.locating_errors():
            choices[number] = device.choose(node.problem, node.scope)
        if will_run:
            device.anticipate(choices[number])
    return [Placed(node, choices[number]) for number, node in enumerate(nodes)]
