"""Attaching the elementwise work around each matrix product and convolution to it, as a Contraction.

Work is attached where ordinary fusion would have to launch a kernel for it, and the device has a fast solver for the
form. Anything else is left alone: fusion computes it for nothing inside a kernel that has to run anyway.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import replace

from minidl.codegen.contraction import Contraction, standard_epilogue
from minidl.codegen.fused import REDUCTIONS
from minidl.compiler.passes.contract.draft import Draft
from minidl.compiler.passes.contract.shapes import is_in_step, reduction_before_reshape
from minidl.compiler.passes.contract.uses import Uses
from minidl.compiler.passes.prune import prune
from minidl.core.device import Device, offered_choice
from minidl.core.elementwise import Elementwise
from minidl.core.movement import Reshape
from minidl.ir.graph import Graph, Node, Value
from minidl.ops.convolution import ConvForward

LONGEST_EPILOGUE = 12  # This counts nodes. A fast kernel repeats the epilogue's code for each vector of a tile.


class _Attaching:
    """The pass over one graph. It leaves its results in `uses.replacements`."""

    def __init__(self, graph: Graph, device: Device) -> None:
        self.uses, self.device = Uses(graph), device

    def _followers(self, result: Value) -> tuple[list[int], int]:
        """Return the nodes that an epilogue could hold, in order, and the latest position at which it can run.

        That is before the first user that it could not hold. Nodes after that one count if their operands are ready.
        """
        uses, inside, totals, followers = self.uses, {result}, set[Value](), list[int]()
        pending, axes = sorted(uses.users[result]), set[tuple[int, ...]]()
        latest, is_blocked = uses.made_at[result], False
        while pending and len(followers) < LONGEST_EPILOGUE:
            position = heapq.heappop(pending)
            if position in followers:
                continue
            node = uses.nodes[position]
            reduction = reduction_before_reshape(node, result.spec) if isinstance(node.op, REDUCTIONS) else None
            if position in uses.replacements or not uses.written.isdisjoint(node.outputs):
                fits = False
            elif reduction:
                fits = node.inputs[0] in inside and axes <= {reduction.axes}
            else:
                fits = totals.isdisjoint(node.inputs) and is_in_step(node, inside, result.spec)
            are_ready = (uses.is_ready(x, node, result.spec, latest) for x in node.inputs if x not in inside)
            if not fits or (is_blocked and not all(are_ready)):
                is_blocked = True
                continue
            axes.update([reduction.axes] if reduction else [])
            (totals if reduction else inside).update(node.outputs)
            followers.append(position)
            latest = latest if is_blocked else position
            for user in {user for value in node.outputs for user in uses.users[value]}:
                heapq.heappush(pending, user)
        return followers, latest

    def _is_folded(self, core: Node, followers: Sequence[int]) -> bool:
        """Whether a convolution has a constant filter and is followed by a constant bias, as `fold` leaves it."""
        if not (followers and isinstance(core.op, ConvForward) and self.uses.is_constant(core.inputs[1])):
            return False
        draft = Draft(self.uses, core, followers[:1], False)
        form = standard_epilogue(draft.nodes()[0].problem)
        return form is not None and form.bias and self.uses.is_constant(draft.inputs[2])

    def _drafts(self, core: Node, followers: Sequence[int]) -> Iterator[Draft]:
        """Yield the forms that are worth having, the best first.

        Inference takes whatever follows a folded convolution, once, rather than in each window of a pooling after it.
        """
        folded = self._is_folded(core, followers)
        for count in reversed(range(len(followers) + 1)):
            if count and isinstance(self.uses.nodes[followers[count - 1]].op, Reshape):
                continue
            # Libraries take no prologue, and only a narrowed bias. A folded convolution's is narrowed on any device.
            for with_prologues, narrowed in ((True, folded), (False, folded), (False, not folded)):
                if not (count or with_prologues):
                    break  # It would be the core alone.
                draft = Draft(self.uses, core, followers[:count], folded and count > 0)
                if count and not (draft.pays() or (folded and len(draft.outputs) == 1)):
                    break
                if with_prologues and not draft.attach_prologue(0) | draft.attach_prologue(1):
                    continue
                changed = narrowed and draft.narrow_bias()
                if changed or narrowed == folded:
                    yield draft

    def attach(self, position: int) -> None:
        """Replace a product or a convolution by the best form that the device has a solver for, if any."""
        core = self.uses.nodes[position]
        followers, latest = self._followers(core.outputs[0])
        for draft in self._drafts(core, followers):
            node, views = draft.nodes()
            if offered_choice(self.device, node.problem, node.scope) is None:
                continue
            draft.read_signs_from_activations()
            self.uses.required.update(draft.operands, node.outputs)
            taken = [position, *draft.followers]
            self.uses.replace(taken, min(max(taken), latest), [*draft.before, node, *views])
            return


def _has_work_to_attach(graph: Graph) -> bool:
    """Whether there is an elementwise op, or a reduction of a contraction's result."""
    results: set[Value] = set()
    for op, inputs, outputs, *_ in graph.nodes:
        follows = not results.isdisjoint(inputs)
        if isinstance(op, Elementwise) or (follows and isinstance(op, REDUCTIONS)):
            return True
        if follows or op.contraction:
            results.update(outputs)
    return False


def attach_to_contractions(graph: Graph, device: Device) -> Graph:
    """Return the graph with a Contraction for each product or convolution that gains from one."""
    if not device.supports(Contraction) or not any(node.op.contraction for node in graph.nodes):
        return graph
    if not _has_work_to_attach(graph):
        return prune(graph)
    attaching = _Attaching(graph, device)
    for position, node in enumerate(graph.nodes):
        if node.op.contraction and node.outputs[0].spec.size and node.scope.settings.allows_fusion:
            attaching.attach(position)
    nodes, replacements = enumerate(attaching.uses.nodes), attaching.uses.replacements
    # The selector may have tried algorithms on buffers that nothing else will fit. For one op, as plain mode lowers it,
    # that is not worth emptying a pool of memory that the next ops need.
    if replacements and sum(node.op.contraction for node in graph.nodes) > 2:
        device.release_unused_memory()
    return prune(replace(graph, nodes=[new for n, node in nodes for new in replacements.get(n, [node])]))
