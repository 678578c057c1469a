"""Which elementwise values are materialised: written to memory, rather than computed again by each of their users."""

import functools
import math
from collections import Counter
from collections.abc import Iterable

from minidl.codegen.scalars import UNROLLED_ITERATIONS
from minidl.compiler.passes.fusion.dataflow import Dataflow
from minidl.compiler.passes.fusion.traffic import SLOW_PRIMITIVES, Traffic, taps
from minidl.core.elementwise import Elementwise
from minidl.core.fill import Arange, Fill
from minidl.core.movement import Broadcast, Reshape, Slice
from minidl.ir import expr
from minidl.ir.dtypes import BOOL, FLOAT64
from minidl.ir.expr import Expr
from minidl.ir.graph import Node, Value
from minidl.ir.spec import Spec
from minidl.ops.pooling import Pool, PoolBackward
from minidl.ops.random import Uniform

LONGEST_CHAIN = 96  # The `code_size` behind one value, with a node counted for every place that it is computed at.
MOST_SLICES = 4  # Of a value that is not stored. The code that computes it is repeated for each.
MOST_SHARED_OPERANDS = 8  # Of a small value that is computed again by each of its users.
SMALL_LOOP = 2**15  # Elements. Up to here a launch costs more than any arithmetic.
WORTH_STORING = 2**11  # Elements. Computing fewer again costs next to nothing.

# A node behind a value, with the nodes on the way to it that read their operand at another place than their own.
_Use = tuple[int, tuple[int, ...]]


def nodes_to_materialise(flow: Dataflow) -> set[int]:
    """Return the nodes whose result is written to memory rather than fused into its users.

    Beyond those that must be, it tries values with several users, and masks, which are far smaller than their operands.
    """
    stored = _Limits(flow).stored
    least = WORTH_STORING if flow.fixed_sizes else 1
    candidates = [
        n
        for n in sorted(flow.elements - flow.views - stored)
        for value in flow.nodes[n].outputs
        if value.size > least and (len(flow.users[value]) > 1 or value.spec.dtype == BOOL)
    ]
    if not candidates:
        return stored
    traffic = Traffic(flow, stored)
    rejected = 0  # In a row.
    for n in candidates * 2:  # A second round lets an early choice answer the later ones.
        before = traffic.total
        traffic.toggle(n)
        rejected = rejected + 1 if traffic.total >= before else 0
        if rejected:
            traffic.toggle(n)
        if rejected == len(candidates):
            break
    return traffic.stored


class _Limits:
    """Finds `stored`: the nodes that others need in memory, and those whose fusion would multiply work or code."""

    def __init__(self, flow: Dataflow) -> None:
        self.flow, self.stored = flow, {flow.source(value) for value in flow.required}
        self.stored.update(_cut_into_many(flow))
        self.chains: dict[int, set[_Use]] = {}
        self.operands: dict[int, set[Value]] = {}  # What a node is computed from, of its own size and in memory.
        self.reads_pooling: set[int] = set()  # A second pooling would repeat the first of these for each window.
        self.slow: set[int] = set()  # Fusing these into a larger loop would repeat a costly function.
        for n in sorted(flow.elements):
            self._visit(n, flow.nodes[n])
        self.stored &= flow.elements

    def _visit(self, n: int, node: Node) -> None:
        flow, fused = self.flow, self._still_fused(node.inputs)
        if fused:
            count = len(self.stored)
            for value, maker in fused.items():
                if self._repeats(node, value, maker):
                    source = flow.source(value)
                    if not isinstance(flow.nodes[source].op, Fill | Arange):
                        self.stored.add(source)
            fused = fused if len(self.stored) == count else self._still_fused(fused)
        if self._limit_chain(n, node, fused):
            fused = self._still_fused(fused)
        self._limit_operands(n, node, fused)
        makers = fused.values()
        if isinstance(node.op, Pool) or not self.reads_pooling.isdisjoint(makers):
            self.reads_pooling.add(n)
        if _is_slow(node) or not self.slow.isdisjoint(makers):
            self.slow.add(n)
        if isinstance(node.op, Pool) and (not isinstance(node.op, PoolBackward) or taps(node) > UNROLLED_ITERATIONS):
            self.stored.add(n)

    def _still_fused(self, operands: Iterable[Value]) -> dict[Value, int]:
        """Return the operands that would be computed inside their reader's kernel, each with the node that makes it."""
        flow, stored = self.flow, self.stored
        return {
            x: flow.maker[x] for x in operands if (source := flow.source(x)) in flow.elements and source not in stored
        }

    def _repeats(self, node: Node, operand: Value, maker: int) -> bool:
        """Return whether a node would compute each element of an operand too many times."""
        op, result = node.op, node.outputs[0].spec
        if isinstance(op, Pool):
            overlap = op.window.cells / math.prod(op.window.stride)
            wide = overlap > 4 or taps(node) > UNROLLED_ITERATIONS
            return isinstance(op, PoolBackward) or wide or maker in self.reads_pooling
        if operand.size < node.outputs[0].size and isinstance(op, Elementwise | Broadcast):
            once = _is_per_channel(operand.spec, result) or (self.flow.fixed_sizes and result.size <= SMALL_LOOP)
            return maker in self.slow or maker in self.reads_pooling or not once
        return False

    def _limit_chain(self, n: int, node: Node, fused: dict[Value, int]) -> bool:
        """Store a node's operands if too much lies behind them for one kernel. Return whether that is so."""
        chain: set[_Use] = set()
        for maker in fused.values():
            chain |= self.chains[maker]
        is_view = n in self.flow.views
        if not (isinstance(node.op, Elementwise) or (is_view and isinstance(node.op, Reshape))):
            chain = {(earlier, (*way, n)) for earlier, way in chain}
        if is_too_long := not is_view and self._code_size(chain) >= LONGEST_CHAIN:
            sizes = {x: self._code_size(self.chains[maker]) for x, maker in fused.items()}
            self.stored.update(self.flow.source(x) for x, size in sizes.items() if size > 1)
            chain = set()
        chain.add((n, ()))
        self.chains[n] = chain
        return is_too_long

    def _code_size(self, chain: set[_Use]) -> int:
        return self.flow.code_size([n for n, _ in chain])

    def _limit_operands(self, n: int, node: Node, fused: dict[Value, int]) -> None:
        """Store a small value that has many operands and several users, such as the running sum of residual layers.

        Each user would otherwise compute all of it again, in a kernel unlike any other.
        """
        value = node.outputs[0]
        operands = self.operands[n] = set()
        for x in node.inputs:
            if x.size == value.size:
                operands |= self.operands[fused[x]] if x in fused else {x}
        is_small = value.size <= WORTH_STORING or not self.flow.fixed_sizes
        if (
            len(operands) > MOST_SHARED_OPERANDS
            and value.size > 1
            and is_small
            and n not in self.flow.views
            and len(self.flow.users[value]) > 1
        ):
            self.stored.add(n)


def _cut_into_many(flow: Dataflow) -> list[int]:
    """Return the nodes whose result is read in many slices, as a sequence is by the steps of a loop."""
    pieces: Counter[Value] = Counter()
    for n in sorted(flow.elements, reverse=True):
        node = flow.nodes[n]
        if isinstance(node.op, Slice) or n in flow.views:
            pieces[node.inputs[0]] += max(pieces.pop(node.outputs[0], 0), isinstance(node.op, Slice))
    return [flow.source(value) for value, count in pieces.items() if count > MOST_SLICES]


@functools.lru_cache(maxsize=1024)
def _has_slow_primitive(formula: Expr) -> bool:
    return any(part.op in SLOW_PRIMITIVES for part in expr.walk([formula]))


def _is_slow(node: Node) -> bool:
    slow = isinstance(node.op, Elementwise) and _has_slow_primitive(node.op.formula)
    return slow or isinstance(node.op, Uniform) or FLOAT64 in [value.spec.dtype for value in node.inputs]


def _is_per_channel(operand: Spec, loop: Spec) -> bool:
    """Return whether a kernel over `loop` can compute an operand once for each thread."""
    shape = (1,) * (len(loop.shape) - len(operand.shape)) + operand.shape
    return operand.size == 1 or operand.size == shape[loop.order[-1]]
