"""The cost of a choice of materialised nodes, in bytes of memory traffic, kept up to date as the choice changes."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection

from minidl.codegen.elements import overlapping_windows
from minidl.compiler.passes.fusion.dataflow import Dataflow, Slot
from minidl.core.elementwise import Elementwise
from minidl.ir import expr
from minidl.ir.dtypes import BOOL
from minidl.ir.expr import Expr
from minidl.ir.graph import Node, Value
from minidl.ir.spec import Spec
from minidl.ops.pooling import Pool, PoolBackward
from minidl.ops.random import Uniform

BYTES_PER_INSTRUCTION = 0.04  # Half of what memory delivers while an instruction runs, as the two overlap.
LAUNCH_BYTES = 2**21  # What memory could have delivered in the time of one more launch.
SLOW_PRIMITIVES = expr.TRANSCENDENTALS | {"power", "floor_divide", "remainder"}


def packs_as_bits(spec: Spec, fixed_sizes: bool) -> bool:
    """Return whether a thread, which handles eight neighbours in memory, can write a byte of this mask alone.

    With open sizes only channels count, since a last axis may be a length that is a multiple of 8 by chance.
    """
    if spec.dtype != BOOL:
        return False
    innermost = next((axis for axis in reversed(spec.order) if spec.shape[axis] > 1), None)
    return (
        innermost is not None
        and spec.shape[innermost] % 8 == 0
        and (fixed_sizes or 1 == innermost < len(spec.shape) - 1)
    )


def taps(node: Node) -> int:
    """Return how many elements of its operand a node reads for one of its own."""
    if isinstance(node.op, PoolBackward):
        return math.prod(overlapping_windows(node.op.window))
    return node.op.window.cells if isinstance(node.op, Pool) else 1


@functools.lru_cache(maxsize=4096)
def _bytes(spec: Spec, fixed_sizes: bool) -> int:
    return spec.distinct_bytes // (8 if packs_as_bits(spec, fixed_sizes) else 1)


@functools.lru_cache(maxsize=1024)
def _formula_instructions(formula: Expr) -> int:
    return sum(8 if part.op in SLOW_PRIMITIVES else 1 for part in expr.walk([formula]) if part.args)


def _arithmetic_bytes(node: Node) -> int:
    """Return roughly what memory could deliver in the time that a node's arithmetic takes."""
    if isinstance(node.op, Elementwise):
        instructions = _formula_instructions(node.op.formula)
    else:
        instructions = 60 if isinstance(node.op, Uniform) else 4 * taps(node) if isinstance(node.op, Pool) else 0
    return round(BYTES_PER_INSTRUCTION * instructions * node.outputs[0].size)


def _open_launch_bytes(flow: Dataflow) -> int:
    """Return a launch's cost where sizes are open. It grows with them: it is a quarter of the average value."""
    return sum(flow.nodes[n].outputs[0].spec.distinct_bytes for n in flow.elements) // (4 * len(flow.elements) or 1) + 1


class _Launch:
    """All the roots of one slot, costed as if they were one launch."""

    def __init__(self) -> None:
        self.roots: set[int] = set()
        self.computed: set[int] = set()
        self.reads: dict[Value, int] = {}  # By the computed nodes.


class Traffic:
    """`total` is what all the kernels move, with their launches and their arithmetic counted as bytes too.

    A change visits only the nodes that begin or cease to be computed somewhere, whatever the size of the graph.
    """

    def __init__(self, flow: Dataflow, stored: Collection[int]) -> None:
        self.flow, self.stored, self.total = flow, set(stored), 0
        self._bytes = {value: _bytes(value.spec, flow.fixed_sizes) for value in {*flow.maker, *flow.users}}
        self._launch_bytes = LAUNCH_BYTES if flow.fixed_sizes else _open_launch_bytes(flow)
        self._levels = flow.levels(stored)  # Storing one more value seldom changes these.
        self._kernels: dict[Slot, _Launch] = defaultdict(_Launch)
        self._readers: dict[Value, set[_Launch]] = defaultdict(set)
        self._arithmetic = {n: _arithmetic_bytes(flow.nodes[n]) for n in flow.elements}
        self._views: dict[int, list[int]] = defaultdict(list)  # Those that are loaded if the node is stored.
        for view in flow.passed_as_views:
            self._views[flow.source(view)].append(flow.maker[view])
        for n in sorted({*stored, *flow.reductions}):
            self._update(self._toggle_root(n), n)

    def toggle(self, n: int) -> None:
        """Store a node that was not stored, or the reverse."""
        self.stored ^= {n}
        self._update(self._toggle_root(n), n)
        for changed in (n, *self._views[n]):
            for kernel in {kernel for value in self.flow.nodes[changed].outputs for kernel in self._readers[value]}:
                self._update(kernel, changed)

    def _toggle_root(self, n: int) -> _Launch:
        kernel = self._kernels[self.flow.loop(n), self._levels[n]]
        launched = bool(kernel.roots)
        kernel.roots ^= {n}
        written = sum(map(self._bytes.__getitem__, self.flow.nodes[n].outputs))
        self.total += self._launch_bytes * (bool(kernel.roots) - launched) + (
            written if n in kernel.roots else -written
        )
        return kernel

    def _update(self, kernel: _Launch, changed: int) -> None:
        """Bring what a kernel computes and loads up to date, from one node backwards."""
        flow, reads, computed, pending = self.flow, kernel.reads, kernel.computed, [changed]
        while pending:
            n = pending.pop()
            node, is_read, read_bytes = flow.nodes[n], False, 0
            for value in node.outputs:
                if value in reads:
                    is_read, read_bytes = True, read_bytes + self._bytes[value]
            is_computed = n in kernel.roots or (is_read and flow.is_inlined(n, self.stored))
            if is_computed == (n in computed):
                continue
            sign = 1 if is_computed else -1
            (computed.add if is_computed else computed.remove)(n)
            self.total += sign * (self._arithmetic.get(n, 0) - read_bytes)
            for value in node.inputs:
                reads[value] = count = reads.get(value, 0) + sign
                if count != is_computed:  # Only its first reader's arrival and its last one's going matter.
                    continue
                if is_computed:
                    self._readers[value].add(kernel)
                else:
                    self._readers[value].remove(kernel)
                    del reads[value]
                maker = flow.maker.get(value)
                if maker not in computed:
                    self.total += sign * self._bytes[value]
                if maker is not None:
                    pending.append(maker)
