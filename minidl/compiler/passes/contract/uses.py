"""What the pass knows of a graph's values, which it keeps up to date as it replaces nodes."""

from collections import defaultdict
from collections.abc import Sequence

from minidl.codegen.fused import REDUCTIONS
from minidl.codegen.nest import ELEMENT_OPS
from minidl.codegen.scalars import as_stored
from minidl.compiler.passes.contract.shapes import is_in_step, lies_like
from minidl.compiler.passes.derived import Dependence, dependences
from minidl.core.fill import Fill
from minidl.ir.expr import Expr
from minidl.ir.graph import Graph, Node, Value
from minidl.ir.spec import Spec

LONGEST_CHAIN = 3  # This counts the nodes that an epilogue computes for each of its operands.
_FUSABLE = (*ELEMENT_OPS, *REDUCTIONS)


class Uses:
    """Who makes and who reads each value of a graph, and which values will be in memory whatever fusion does."""

    def __init__(self, graph: Graph) -> None:
        self.nodes, self.results, self.written = list(graph.nodes), set(graph.results), set(graph.writes.values())
        self.maker = graph.makers()
        self.made_at = {value: position for position, node in enumerate(graph.nodes) for value in node.outputs}
        self._dependences = dependences(graph)
        self.users: dict[Value, set[int]] = defaultdict(set)  # Nodes are known by their positions.
        self.required = set(graph.outputs)
        self.replacements: dict[int, list[Node]] = {}  # What stands in the place of each node that has been taken.
        for position, node in reversed(list(enumerate(graph.nodes))):
            for value in node.inputs:
                self.users[value].add(position)
            passes_on = node.outputs[0] in self.required and node.is_view
            is_fusable = isinstance(node.op, _FUSABLE) and not passes_on
            self.required.update(node.needed_in_memory if is_fusable else node.inputs)

    def is_derived(self, value: Value) -> bool:
        """Whether a value depends on Variables, and on nothing else."""
        return self._dependences.get(value, Dependence.NOTHING) is not Dependence.NOTHING

    def is_constant(self, value: Value) -> bool:
        """Whether a value depends on nothing but Variables that the graph does not write."""
        return self._dependences.get(value, Dependence.WRITTEN_VARIABLES) is not Dependence.WRITTEN_VARIABLES

    def in_memory(self, value: Value) -> bool:
        """Whether a value will be in memory whatever fusion does, so that reading it costs no launch."""
        maker = self.maker.get(value)
        if maker is None or value in self.required or not isinstance(maker.op, ELEMENT_OPS):
            return True
        return self.in_memory(maker.inputs[0]) if maker.is_view else self.is_derived(value)

    def constant_of(self, value: Value) -> Expr | None:
        """Return the constant that a value is filled with, which a formula holds in its place."""
        maker = self.maker.get(value)
        return as_stored(maker.op.constant, maker.op.dtype) if maker and isinstance(maker.op, Fill) else None

    def chain_to(self, value: Value, reader: Node, result: Spec) -> list[Node]:
        """Return the few nodes, if there are such, by which an epilogue can compute an operand that is not in memory.

        A gate's bias and activation are such nodes: each has one operand as large as the result. The last comes first.
        """
        chain: list[Node] = []
        if not lies_like(value.spec, reader.outputs[0].spec):
            return []
        while not self.in_memory(value):
            chain.append(maker := self.maker[value])
            large = {x for x in maker.inputs if x.spec.size == result.size}
            has_the_rest = all(self.constant_of(x) or self.in_memory(x) for x in maker.inputs if x not in large)
            is_link = len(large) == 1 and has_the_rest and is_in_step(maker, large, result)
            if len(chain) > LONGEST_CHAIN or not is_link:
                return []
            (value,) = large
        return chain

    def is_ready(self, value: Value, reader: Node, result: Spec, position: int) -> bool:
        """Whether an epilogue at a position can have an operand."""
        chain = self.chain_to(value, reader, result)
        read = {value, *(x for node in chain for x in node.inputs)} - {node.outputs[0] for node in chain}
        return all(self.constant_of(x) or self.made_at.get(x, -1) < position for x in read)

    def replace(self, positions: Sequence[int], place: int, nodes: list[Node]) -> None:
        """Put these nodes at one of the `positions`, and drop the others."""
        self.replacements |= {position: [] for position in positions} | {place: nodes}
        self.made_at |= {value: place for node in nodes for value in node.outputs}
        self.maker |= {value: node for node in nodes for value in node.outputs}
        for value in (value for node in nodes for value in node.inputs):
            self.users[value].add(place)

    def has_one_user(self, value: Value) -> bool:
        return len(self.users[value]) == 1 and value not in self.results
