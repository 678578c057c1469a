"""Which elementwise values are written to memory."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection

from minidl.codegen.elements import overlapping_windows
from minidl.codegen.scalars import UNROLLED_TURNS
from minidl.compiler.passes.fusion.dataflow import Dataflow, Slot
from minidl.core.elementwise import Elementwise
from minidl.core.fill import Arange, Fill
from minidl.core.movement import Broadcast, Reshape
from minidl.ir import expr
from minidl.ir.dtypes import BOOL, FLOAT64
from minidl.ir.graph import Node, Value
from minidl.ir.spec import Spec
from minidl.ops.pooling import Pool, PoolBackward
from minidl.ops.random import Uniform

LONGEST_CHAIN = 96  # nodes behind one value, each counted once for every place that it is computed at
SMALL_LOOP = 2**15  # elements: here a launch costs more than any arithmetic
WORTH_STORING = 2**11  # elements: computing fewer again costs next to nothing
BYTES_PER_INSTRUCTION = 0.04  # half of what memory delivers while an instruction runs, as the two overlap
LAUNCH_BYTES = 2**21  # what memory could have delivered in the time of one more launch
_SLOW = {"power", "exp", "log", "sin", "cos", "tanh", "sigmoid", "floor_divide", "remainder"}


def packs_as_bits(spec: Spec) -> bool:
    """Whether a thread, which handles eight neighbours along the innermost axis, can write a mask's byte alone."""
    innermost = next((spec.shape[axis] for axis in reversed(spec.order) if spec.shape[axis] > 1), 1)
    return spec.dtype == BOOL and innermost % 8 == 0


@functools.lru_cache(maxsize=1024)
def _bytes(spec: Spec) -> int:
    return spec.nbytes // (8 if packs_as_bits(spec) else 1)


def _taps(node: Node) -> int:
    """How many elements of its operand a node reads for one of its own."""
    if isinstance(node.op, PoolBackward):
        return math.prod(overlapping_windows(node.op.window))
    return node.op.window.cells if isinstance(node.op, Pool) else 1


def _instructions(node: Node) -> int:
    """Roughly, for one element."""
    if isinstance(node.op, Elementwise):
        return sum(8 if part.op in _SLOW else 1 for part in expr.walk([node.op.formula]) if part.args)
    return 60 if isinstance(node.op, Uniform) else 4 * _taps(node) if isinstance(node.op, Pool) else 0


def _is_slow(node: Node) -> bool:
    slow = isinstance(node.op, Elementwise) and any(part.op in _SLOW for part in expr.walk([node.op.formula]))
    return slow or isinstance(node.op, Uniform) or any(value.spec.dtype == FLOAT64 for value in node.inputs)


def _is_per_channel(operand: Spec, loop: Spec) -> bool:
    """Whether a kernel over `loop` can compute it once a thread."""
    shape = (1,) * (len(loop.shape) - len(operand.shape)) + operand.shape
    return operand.size == 1 or operand.size == shape[loop.order[-1]]


def _unavoidable(flow: Dataflow) -> set[int]:
    """The nodes that are stored whatever it costs, and those whose fusion would multiply work."""
    stored = {flow.source(value) for value in flow.required}
    chains: dict[int, set[tuple[int, tuple[int, ...]]]] = {}  # of each node: every node behind it, with the way there
    pools, slow = set[int](), set[int]()  # the nodes that have one behind them, or are one

    def behind(node: Node) -> list[tuple[Value, int]]:
        makers = [(value, flow.maker.get(value, -1)) for value in node.inputs]
        return [(value, n) for value, n in makers if n in flow.elements and flow.source(value) not in stored]

    for n in sorted(flow.elements):
        node = flow.nodes[n]
        op, result = node.op, node.outputs[0].spec
        for value, maker in behind(node):
            if isinstance(op, Pool):
                overlap = op.window.cells / math.prod(op.window.stride)
                repeated = isinstance(op, PoolBackward) or overlap > 4 or _taps(node) > UNROLLED_TURNS or maker in pools
            elif isinstance(op, Elementwise | Broadcast) and value.spec.size < result.size:
                once = _is_per_channel(value.spec, result) or result.size <= SMALL_LOOP
                repeated = maker in slow or maker in pools or not once
            else:
                repeated = False
            if repeated and not isinstance(flow.nodes[flow.source(value)].op, Fill | Arange):
                stored.add(flow.source(value))
        stays_in_place = isinstance(op, Elementwise) or (n in flow.views and isinstance(op, Reshape))
        chain = {
            (earlier, way if stays_in_place else (*way, n))
            for _, maker in behind(node)
            for earlier, way in chains.get(maker, ())
        }
        if len(chain) >= LONGEST_CHAIN and n not in flow.views:
            stored.update(flow.source(value) for value, maker in behind(node) if len(chains[maker]) > 1)
            chain = set()
        chains[n] = chain | {(n, ())}
        for marked, own in ((pools, isinstance(op, Pool)), (slow, _is_slow(node))):
            if own or any(maker in marked for _, maker in behind(node)):
                marked.add(n)
        if isinstance(op, Pool) and (not isinstance(op, PoolBackward) or _taps(node) > UNROLLED_TURNS):
            stored.add(n)
    return stored & flow.elements


class _Traffic:
    """The bytes that each kernel moves, as values are added to or dropped from those stored."""

    def __init__(self, flow: Dataflow, stored: Collection[int]) -> None:
        self.flow, self.stored = flow, set(stored)
        self.levels = flow.levels(stored)  # which storing one more value seldom changes
        self.roots = flow.slots({*stored, *flow.reductions}, self.levels)
        self.touching: dict[int, set[Slot]] = defaultdict(set)  # the kernels that would ever compute or load a node
        for slot, roots in self.roots.items():
            for n in flow.reach(roots, stored).computed:
                self.touching[n].add(slot)
        self.work = {
            n: BYTES_PER_INSTRUCTION * _instructions(flow.nodes[n]) * flow.nodes[n].outputs[0].spec.size
            for n in flow.elements
        }

    def home(self, n: int) -> Slot:
        return self.flow.loop(n), self.levels[n]

    def cost(self, slot: Slot) -> float:
        if not (roots := self.roots[slot]):
            return 0
        computed, loaded = self.flow.reach(roots, self.stored)
        moved = [*loaded, *(value for n in roots for value in self.flow.nodes[n].outputs)]
        return LAUNCH_BYTES + sum(_bytes(value.spec) for value in moved) + sum(self.work.get(n, 0) for n in computed)

    def toggle(self, n: int) -> None:
        self.stored ^= {n}
        if n in self.stored:
            self.roots[self.home(n)].append(n)
            for upstream in self.flow.reach([n], self.stored).computed:
                self.touching[upstream].add(self.home(n))
        else:
            self.roots[self.home(n)].remove(n)

    def toggle_if_cheaper(self, n: int) -> None:
        slots = {self.home(n), *self.touching[n]}
        before = sum(map(self.cost, slots))
        self.toggle(n)
        if sum(map(self.cost, slots)) >= before:
            self.toggle(n)


def nodes_to_materialise(flow: Dataflow) -> set[int]:
    """Worth trying are values with several users, and masks, which are a sixteenth of what they are computed from."""
    traffic = _Traffic(flow, _unavoidable(flow))
    candidates = [
        n
        for n in sorted(flow.elements - flow.views - traffic.stored)
        for value in flow.nodes[n].outputs
        if value.spec.size > WORTH_STORING and (len(flow.users[value]) > 1 or value.spec.dtype == BOOL)
    ]
    for n in candidates * 2:  # a second round lets an early choice answer the later ones
        traffic.toggle_if_cheaper(n)
    return traffic.stored
