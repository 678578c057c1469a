"""Constant folding for inference: what scales and shifts a convolution's channels becomes its filter and one bias."""

from minidl.compiler.passes.derived import constant_values
from minidl.compiler.passes.prune import prune
from minidl.core.elementwise import Elementwise
from minidl.core.fill import Fill
from minidl.core.movement import Reshape
from minidl.ir import expr
from minidl.ir.dtypes import FLOAT32, widened
from minidl.ir.graph import Graph, Node, NodeList, Value
from minidl.ops.convolution import ConvForward
from minidl.ops.spatial import channel_shape


def _factor(node: Node, position: int) -> expr.Expr | None:
    """Return the factor of an operand, if the node is that times the operand plus what does not depend on it."""
    assert isinstance(node.op, Elementwise)
    formula, count = node.op.formula, len(node.inputs)
    if not {part.op for part in expr.walk([formula])} <= {"arg", "const", "add", "subtract", "multiply", "divide"}:
        return None
    gradient = expr.gradients(formula, count).get(position)
    if gradient is None or position in expr.compact(gradient)[1]:
        return None
    return expr.substitute(gradient, {expr.arg(count, formula.dtype): expr.const(1, formula.dtype)})


class _Folding:
    """The folding of one graph. `replacements` collects the new nodes."""

    def __init__(self, graph: Graph) -> None:
        self.constant = constant_values(graph)
        self.nodes, self.results = graph.nodes, set(graph.results)
        self.maker, self.users = graph.makers(), graph.users()
        self.replacements: dict[Value, list[Node]] = {}  # Keyed by the output of the last node that they replace.

    def follower(self, value: Value) -> Node | None:
        """Return the one node that uses a value, if it is elementwise and keeps the spec."""
        if len(self.users[value]) != 1 or value in self.results:
            return None
        node = self.nodes[self.users[value][0]]
        if node.inputs.count(value) > 1:
            return None
        return node if isinstance(node.op, Elementwise) and node.outputs[0].spec == value.spec else None

    def fold(self, convolution: Node) -> None:
        """Move the constant scales and shifts that follow a convolution into its filter and one addition."""
        (x, weight), (y,), dtype = convolution.inputs, convolution.outputs, convolution.outputs[0].spec.dtype
        per_channel, wide = channel_shape(y.spec.shape), widened(dtype)
        added, absorbed = NodeList(convolution.scope), list[Node]()
        add = added.add
        cast = self.maker.get(weight)  # The weights are scaled before they are rounded.
        exact = cast.inputs[0] if cast and cast.op == Elementwise.copying(FLOAT32, dtype) else weight
        shift, scaled = add(Fill(per_channel, expr.const(0, wide), wide)), exact
        while (node := self.follower(y)) and (factor := _factor(node, node.inputs.index(y))):
            others = [value for value in node.inputs if value is not y]
            are_constant = all(v in self.constant and v.spec.shape in ((), per_channel) for v in others)
            if factor.dtype != wide or not are_constant:
                break
            assert isinstance(node.op, Elementwise)
            operands = [shift if value is y else value for value in node.inputs]
            if factor is not expr.const(1, wide):
                scale = add(Reshape((per_channel[1], 1, *per_channel[2:])), add(Elementwise(factor, wide), *operands))
                scaled = add(Elementwise(expr.arg(0, wide) * expr.arg(1, wide), wide), scaled, scale)
            shift, (y,) = add(Elementwise(node.op.formula, wide), *operands), node.outputs
            absorbed.append(node)
        if not absorbed:
            return
        weight = weight if scaled is exact else add(Elementwise.copying(wide, dtype), scaled)
        product = add(convolution.op, x, weight)
        plus_shift = Elementwise(expr.arg(0, wide) + expr.arg(1, wide), dtype)
        scopes = tuple(node.scope for node in absorbed)
        self.replacements[y] = [*added, Node(plus_shift, (product, shift), (y,), scopes[-1], scopes)]


def fold_convolutions(graph: Graph) -> Graph:
    """Return the graph with its convolutions folded, but for those whose weights it writes, as a training step does."""
    folding = _Folding(graph)
    for node in graph.nodes:
        if isinstance(node.op, ConvForward) and node.inputs[1] in folding.constant:
            folding.fold(node)
    return prune(graph.rewritten(lambda node: folding.replacements.get(node.outputs[0])))
