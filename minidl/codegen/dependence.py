"""What both devices' generators ask of a nest's expressions: what each changes with, and when to compute it."""

from collections.abc import Callable, Container, Iterable, Iterator

from minidl.ir.expr import Expr, walk

Dependence = dict[Expr, frozenset[str]]  # The counters that each value changes with, operands first.


def dependence(roots: Iterable[Expr], lane: str, of_total: Callable[[Expr], frozenset[str]]) -> Dependence:
    """Return the counters that each node changes with. `of_total` answers for the results of earlier stages.

    What a loop carries counts as changing with the counter `lane`, since it is held for each lane.
    """
    found: Dependence = {}
    for node in walk(roots):
        counters = frozenset[str]().union(*(found[operand] for operand in node.args))
        if node.op == "index":
            counters = node.value.counters
        elif node.op == "load":
            counters |= node.value.offset.counters
        elif node.op == "total":
            counters = of_total(node)
        elif node.op == "carry":
            counters = frozenset({node.value[0], lane})
        elif node.op == "loop":
            counters = counters - {node.value.name} | {lane}
        found[node] = counters
    return found


def unknown_nodes(root: Expr, known: Container[Expr], opaque: str) -> Iterator[Expr]:
    """Yield what must be computed to get `root`, operands first. The caller adds each node to `known` in turn.

    The operands of a node whose op is `opaque` are left to the caller.
    """
    pending = [root]
    while pending:
        node = pending[-1]
        operands = () if node.op == opaque or node in known else node.args
        if missing := [operand for operand in operands if operand not in known]:
            pending += reversed(missing)
        elif pending.pop() not in known:
            yield node
