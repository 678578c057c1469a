"""Placement: an engine and an algorithm for every node that has work to do."""

from typing import NamedTuple

from minidl.core.device import Device
from minidl.core.errors import MinidlError
from minidl.core.graph import Graph, Node
from minidl.core.op import Choice


class Placed(NamedTuple):
    node: Node
    choice: Choice


def place(graph: Graph, device: Device) -> list[Placed]:
    """Each node gets the best engine that its own scope allows; the choice records why others were passed over."""
    placed = []
    for node in graph.nodes:
        if not node.is_view and any(value.spec.size for value in node.outputs):
            try:
                placed.append(Placed(node, device.choose(node.problem, node.scope)))
            except MinidlError as error:
                error.where = error.where or node.scope.where
                raise
    return placed
