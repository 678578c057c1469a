"""One launch for kernels that do the same to different tensors, as an optimiser's updates do."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

from minidl.codegen.fused import Batch
from minidl.codegen.nest import flat_signature
from minidl.compiler.passes.ordering import LAST, Pending
from minidl.ir.graph import Node

MOST_POINTERS = 2000  # A kernel's arguments must fit in 32 KiB.


def batched(kernels: Sequence[Pending]) -> Iterator[Pending]:
    """Yield the kernels, with like ones at the start or the end of the step merged into batches.

    One that loads what another of its level stores is left alone, so that the parts of a batch are independent.
    """
    made_at = {value: kernel.level for kernel in kernels for value in kernel.node.outputs}
    kernels_at = Counter(kernel.level for kernel in kernels)
    alike: dict[Hashable, list[Pending]] = defaultdict(list)
    for number, kernel in enumerate(kernels):
        independent = all(made_at.get(value) != kernel.level for value in kernel.node.inputs)
        at_either_end = not 1 < kernel.level < LAST
        has_others = kernels_at[kernel.level] > 1
        signature = flat_signature(kernel.node.problem) if independent and at_either_end and has_others else None
        alike[number if signature is None else (kernel.level, signature)].append(kernel)
    for group in alike.values():
        first = group[0].node
        most = max(MOST_POINTERS // (len(first.inputs) + len(first.outputs) + 2), 1)
        for start in range(0, len(group), most):
            yield group[start]._replace(node=_batch_of([kernel.node for kernel in group[start : start + most]]))


def _batch_of(nodes: Sequence[Node]) -> Node:
    if len(nodes) == 1:
        return nodes[0]
    inputs = tuple(value for node in nodes for value in node.inputs)
    outputs = tuple(value for node in nodes for value in node.outputs)
    scopes = tuple(scope for node in nodes for scope in node.merged)
    return Node(Batch(tuple(node.problem for node in nodes)), inputs, outputs, nodes[0].scope, scopes)
