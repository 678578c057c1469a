"""A generated kernel's passes, and the values that it computes once and keeps, for other rows or for later stages."""

import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from minidl.codegen.dependence import Dependence, dependence
from minidl.devices.cpu.isa import Isa
from minidl.devices.cpu.llvm.sizes import SMALL, Given
from minidl.devices.cpu.nests.reductions import Reduction
from minidl.devices.cpu.nests.schedule import INSTRUCTIONS
from minidl.devices.cpu.nests.signature import Action, Offset, Signature
from minidl.ir import expr
from minidl.ir.expr import Expr
from minidl.support.sizes import power_of_two_above

GATHERING = 12  # Instructions that a load takes if its lanes are not neighbours.
WORTH_KEEPING = 10  # Instructions. Fewer cost no more than storing a value and loading it again.


class Accumulation(NamedTuple):
    """A reduction in a kernel. It has several terms at a point that is a patch of cells."""

    reduction: Reduction
    action: Action
    terms: list[Expr]


class Plan:
    """What follows from a signature: the passes, what each value changes with, and which are held in tables."""

    def __init__(self, signature: Signature, isa: Isa) -> None:
        self.signature, self.isa, actions, lane = signature, isa, signature.actions, signature.lane
        self.accumulations = []
        for first, *others in signature.reductions:
            dtype = signature.outputs[first.outputs[0]].dtype if first.outputs else first.value.dtype
            terms = [term.value for term in (first, *others)]
            self.accumulations.append(Accumulation(Reduction(first.kind, dtype), first, terms))
        self.reductions = {action.outputs: reduction for reduction, action, _ in self.accumulations if action.outputs}
        stages = range(1 + max(action.stage for action in actions if action.kind != "row"))
        self.passes = [[each.value for each in actions if each.stage == n and each.kind != "row"] for n in stages]
        packed = any(operand.bits for operand in (*signature.inputs, *signature.outputs))
        self.lanes = max(isa.lanes(4), 8 if packed else 1)
        self.lanes = min(self.lanes, power_of_two_above(signature.width or self.lanes))
        self.has_outer_loops = bool(signature.groups or signature.rows)

        # A total changes with what the reduction keeps, and with a counter that is set once its stage is over.
        kept = {name for name, _ in signature.groups} | (set() if signature.columns_reduced else {lane})
        totals = {total: frozenset({*kept, after(each.stage)}) for each in actions for total in each.totals}
        self.depends = dependence([action.value for action in actions], lane, totals.__getitem__)
        self.work = _instructions(self.depends, self.depends, lane) + 2 * len(actions)
        loaded = [node.value.offset for node in self.depends if node.op == "load"]
        self.transposes = not signature.reductions and any(_is_transposed(each, signature) for each in loaded)

        self._choose_tables()
        states = [] if signature.columns_reduced else [each.reduction for each in self.accumulations]
        tabled = itertools.chain(self.task_tabled, *self.stage_tabled)
        # This is how much of the stack each column of a tile takes.
        self.column_bytes = sum(node.dtype.itemsize for node in tabled) + sum(r.held.itemsize * r.words for r in states)

    def _choose_tables(self) -> None:
        """Choose the values that are tabulated once a task, and those tabulated once a group, before each pass."""
        signature, roots, lane = self.signature, self.passes, self.signature.lane
        self.task_tabled = _per_column([*itertools.chain(*roots)], self.depends, lane, ()) * self.has_outer_loops
        self.stage_tabled: list[list[Expr]] = [[] for _ in range(len(roots) + 1)]
        if signature.columns_reduced:
            return
        fixed = [*(name for name, _ in signature.groups), *map(after, range(len(roots)))]
        seen = set(self.task_tabled)
        for stage in range(1, len(roots)):
            totals = [total for each in signature.actions if each.stage == stage - 1 for total in each.totals]
            wanted = dict.fromkeys([*totals, *_per_column(roots[stage], self.depends, lane, fixed)])
            self.stage_tabled[stage] = [node for node in wanted if node not in seen]
            seen.update(wanted)


def after(stage: int) -> str:
    """Return the name of the counter that is set once a stage's reductions are complete."""
    return f"after stage {stage}"


def _is_transposed(offset: Offset, signature: Signature) -> bool:
    """Return whether the lanes of a load lie far apart, and the next group reads their neighbours."""
    step = offset.step(signature.lane)
    is_far = isinstance(step, Given) or abs(step or 0) > SMALL
    return is_far and bool(signature.groups) and offset.step(signature.groups[-1][0]) == 1


def _instructions(nodes: Iterable[Expr], depends: Dependence, lane: str) -> int:
    """Return roughly how many vector instructions these nodes take at one point."""
    iterations = {node.value.name: node.value.size for node in depends if node.op == "loop"}
    return sum(
        INSTRUCTIONS.get(node.op, 1) * max(iterations.get(name, 1) for name in depends[node])
        for node in nodes
        if lane in depends[node]
    )


def _per_column(roots: Sequence[Expr], depends: Dependence, lane: str, fixed: Collection[str]) -> list[Expr]:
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
        return _instructions(nodes, depends, lane) + GATHERING * gathered >= WORTH_KEEPING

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
