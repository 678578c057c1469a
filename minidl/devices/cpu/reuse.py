"""Which values a generated kernel computes once and keeps, for other rows or for later stages."""

from collections.abc import Collection, Iterable, Sequence

from minidl.codegen.dependence import Dependence
from minidl.ir import expr
from minidl.ir.expr import Expr

_INSTRUCTIONS = {"power": 60, "philox": 60, "remainder": 30, "floor_divide": 30, "load": 2, "const": 0}
_INSTRUCTIONS |= dict.fromkeys(expr.TRANSCENDENTALS, 16)
GATHERING = 12  # Instructions that a load takes if its lanes are not neighbours.
WORTH_KEEPING = 10  # Instructions. Fewer cost no more than storing a value and loading it again.


def instructions(nodes: Iterable[Expr], depends: Dependence, lane: str) -> int:
    """Return roughly how many vector instructions these nodes take at one point."""
    iterations = {node.value.name: node.value.size for node in depends if node.op == "loop"}
    return sum(
        _INSTRUCTIONS.get(node.op, 1) * max(iterations.get(name, 1) for name in depends[node])
        for node in nodes
        if lane in depends[node]
    )


def per_column(roots: Sequence[Expr], depends: Dependence, lane: str, fixed: Collection[str]) -> list[Expr]:
    """Return the values to hold in a table: those that change with the column and the `fixed` counters alone.

    Only the last of a chain of such values is taken, and none that costs no more than a load.
    """
    steady = {lane, *fixed}
    used = [operand for node in expr.walk(roots) if not depends[node] <= steady for operand in node.args]
    varying = (node for node in dict.fromkeys([*used, *roots]) if lane in depends[node])
    return [node for node in varying if depends[node] <= steady and node.op not in ("load", "index", "loop")]


def across_stages(
    passes: Sequence[Sequence[Expr]], depends: Dependence, lane: str, tabled: Collection[Expr]
) -> dict[Expr, int]:
    """Return the costly values that a later pass over a row would compute again, each with its first pass."""
    inner = {node.value.name for node in depends if node.op == "loop"}
    computed: dict[Expr, int] = {}
    buffered: dict[Expr, int] = {}

    def operands(node: Expr) -> list[Expr]:
        return [each for each in node.args if lane in depends[each] and each not in tabled and each not in buffered]

    def behind(root: Expr) -> set[Expr]:
        found, pending = {root}, [root]
        while pending:
            fresh = [each for each in operands(pending.pop()) if each not in found]
            found.update(fresh)
            pending += fresh
        return found

    def is_costly(node: Expr) -> bool:
        nodes = behind(node)
        gathered = sum(each.op == "load" and each.value.offset.step(lane) != 1 for each in nodes)
        return instructions(nodes, depends, lane) + GATHERING * gathered >= WORTH_KEEPING

    for number, roots in enumerate(passes):
        pending, seen = list(roots), set[Expr]()
        while pending:
            node = pending.pop()
            if node in seen or node in buffered or node in tabled or lane not in depends[node]:
                continue
            seen.add(node)
            may_buffer = node.op not in ("loop", "index") and inner.isdisjoint(depends[node])
            if computed.setdefault(node, number) < number and may_buffer and is_costly(node):
                buffered[node] = computed[node]
            else:
                pending += node.args
    return buffered
