"""Attaching the elementwise work around each matrix product and convolution to it, as a Contraction.

Work is attached where ordinary fusion would have to launch a kernel for it, and the device has a fast solver for the
form. Anything else is left alone: fusion computes it for nothing inside a kernel that has to run anyway.
"""

import functools
import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from minidl.codegen.contraction import Contraction, Formula, no_epilogue, standard_epilogue, standard_part
from minidl.codegen.fused import REDUCTIONS
from minidl.codegen.nest import ELEMENT_OPS
from minidl.codegen.scalars import as_stored
from minidl.compiler.passes.derived import Dependence, dependences
from minidl.compiler.passes.prune import prune
from minidl.core.device import Device
from minidl.core.elementwise import Elementwise
from minidl.core.fill import Fill
from minidl.core.movement import Reshape, Transpose
from minidl.core.reductions import Moments, Reduce
from minidl.ir import expr
from minidl.ir.dtypes import BOOL
from minidl.ir.expr import Expr
from minidl.ir.graph import Graph, Node, NodeList, Value
from minidl.ir.spec import Spec
from minidl.ops.convolution import ConvForward
from minidl.support.errors import UnavailableError

LONGEST_EPILOGUE = 12  # This counts nodes. A fast kernel repeats the epilogue's code for each vector of a tile.
LONGEST_CHAIN = 3  # This counts the nodes that it computes for each of its operands.
LONGEST_PROLOGUE = 4  # This counts primitives. A plain nest computes a prologue again for each term.
_FUSABLE = (*ELEMENT_OPS, *REDUCTIONS)
_CHEAP = {"cast", "add", "subtract", "multiply", "negative", "abs", "relu", "maximum", "minimum", "less", "where"}


def _lies_like(a: Spec, b: Spec) -> bool:
    """Whether two specs differ at most in their types."""
    return a.shape == b.shape and a.layout == b.layout and a.bits == b.bits


class _Uses:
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
        if not _lies_like(value.spec, reader.outputs[0].spec):
            return []
        while not self.in_memory(value):
            chain.append(maker := self.maker[value])
            large = {x for x in maker.inputs if x.spec.size == result.size}
            has_the_rest = all(self.constant_of(x) or self.in_memory(x) for x in maker.inputs if x not in large)
            is_link = len(large) == 1 and has_the_rest and _continues(maker, large, result)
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


def _shape_before_reshape(operand: Spec, reshaped: Spec, result: Spec) -> tuple[int, ...] | None:
    """Return the shape in which an operand broadcasts to `result` as it does to `reshaped`, if a view can have it."""
    if _lies_like(operand, reshaped):
        return result.shape
    along_last_axis = operand.shape[-1:] == reshaped.shape[-1:] == result.shape[-1:] == (operand.size,)
    return () if operand.size == 1 else (operand.size,) if along_last_axis and operand.is_dense else None


def _before_reshape(node: Node, result: Spec) -> Reduce | Moments | None:
    """Return the reduction of `result` that gives what a node's does of it, perhaps reshaped, if there is one."""
    assert isinstance(node.op, REDUCTIONS)
    shape = node.inputs[0].spec.shape
    if shape == result.shape:
        return node.op
    keeps_columns = shape[-1:] == result.shape[-1:] and node.op.axes == tuple(range(len(shape) - 1))
    return replace(node.op, axes=tuple(range(len(result.shape) - 1))) if keeps_columns else None


@functools.lru_cache(maxsize=1024)
def _applied(op: Elementwise, *terms: Expr) -> Expr:
    """Return what an op stores, as a formula of the terms that stand for its operands."""
    arguments = {expr.arg(position, term.dtype): term for position, term in enumerate(terms)}
    return as_stored(expr.substitute(op.formula, arguments), op.dtype)


def _only_tests_sign(node: Node, value: Value) -> bool:
    """Whether all that a node asks of a value is whether it is above 0, as ReLU's gradient does."""
    if not isinstance(node.op, Elementwise) or node.inputs.count(value) > 1:
        return False
    position = node.inputs.index(value)
    test = {expr.arg(position, value.spec.dtype) > 0: expr.const(True, BOOL)}
    return position not in expr.compact(expr.substitute(node.op.formula, test))[1]


class _Draft:
    """A Contraction that is being put together from a core and some of the nodes around it."""

    def __init__(self, uses: _Uses, core: Node, followers: Sequence[int], folded: bool) -> None:
        self.uses, self.core, self.followers, self.folded = uses, core, followers, folded
        self.result = core.outputs[0].spec
        self.inputs, self.prologues = list(core.inputs), list[Formula | None]((None, None))
        self.before = NodeList(core.scope)  # These prepare inputs, and are views but for the cast of a bias.
        self.operands: list[Value] = []  # These are what the followers read besides each other's values.
        self.formulas = {core.outputs[0]: no_epilogue(self.result.dtype)[0]}
        self.activations: dict[Value, Value] = {}  # The output of each ReLU, by its input.
        for position in followers:
            self._absorb(uses.nodes[position])
        self.outputs = [value for value in reversed(self.formulas) if self._is_wanted(value)]

    def _argument(self, value: Value) -> Expr:
        if value not in self.inputs[2:]:
            self.inputs.append(value)
        return expr.arg(self.inputs.index(value, 2), value.spec.dtype)

    def _absorb(self, node: Node) -> None:
        """Make a follower part of the epilogue, by giving its output a formula."""
        output = node.outputs[0]
        if isinstance(node.op, Elementwise):
            known = [self.formulas.get(value) for value in node.inputs]
            terms = [own.value if own else self._operand(x, node) for own, x in zip(known, node.inputs, strict=True)]
            formula = _applied(node.op, *terms)
            self.formulas[output] = Formula(formula, node.op.dtype)
            is_relu = node.op.formula.op == "relu" and node.op.formula.args[0].op == "arg"
            if is_relu and output.spec == node.inputs[0].spec:
                self.activations[node.inputs[0]] = output
        elif isinstance(node.op, REDUCTIONS):
            self.formulas[output] = self.formulas[node.inputs[0]]._replace(reduction=_before_reshape(node, self.result))
        else:
            self.formulas[output] = self.formulas[node.inputs[0]]

    def _operand(self, value: Value, reader: Node) -> Expr:
        if constant := self.uses.constant_of(value):
            return constant
        if self.uses.chain_to(value, reader, self.result):
            maker = self.uses.maker[value]
            while isinstance(maker.op, Reshape):
                maker = self.uses.maker[maker.inputs[0]]
            assert isinstance(maker.op, Elementwise)
            return _applied(maker.op, *[self._operand(x, maker) for x in maker.inputs])
        (output,) = reader.outputs
        self.operands.append(value)
        if output.spec.shape != self.result.shape:
            shape = _shape_before_reshape(value.spec, output.spec, self.result)
            assert shape is not None
            same = (node.outputs[0] for node in self.before if (node.op, node.inputs) == (Reshape(shape), (value,)))
            value = next(same, None) or self.before.add(Reshape(shape), value)
        return self._argument(value)

    def sign_testers(self, value: Value) -> set[int]:
        """Return the nodes that can read a ReLU's output in place of its input, which then need not be stored."""
        if value not in self.activations:
            return set()
        others = (n for n in self.uses.users[value] if n not in self.followers and n not in self.uses.replacements)
        return {position for position in others if _only_tests_sign(self.uses.nodes[position], value)}

    def _is_wanted(self, value: Value) -> bool:
        """Whether anything outside the Contraction reads a value, which must then be among its outputs."""
        readers = self.uses.users[value].difference(self.followers, self.sign_testers(value))
        readers.update(*(self.sign_testers(x) for x, activation in self.activations.items() if activation is value))
        return bool(readers or value in self.uses.results or self.formulas[value].reduction)

    def pays(self) -> bool:
        """Whether a pass over the result goes, and no more is stored than fusion would store."""
        stored = {self.formulas[value]: value for value in self.outputs if not self.formulas[value].reduction}
        needed = {self.formulas[value] for value in self.outputs if value in self.uses.required}
        spare_bytes = sum(value.spec.nbytes for formula, value in stored.items() if formula not in needed)
        last = self.formulas[self.uses.nodes[self.followers[-1]].outputs[0]]
        saves_a_pass = last in needed or last.reduction is not None
        return saves_a_pass and spare_bytes <= self.result.nbytes and all(map(self.uses.in_memory, self.operands))

    def attach_prologue(self, slot: int) -> bool:
        """Take in the node that makes an operand, if that is cheap and would be a launch of its own."""
        uses, value, views = self.uses, self.core.inputs[slot], list[Node]()
        while (
            (maker := uses.maker.get(value)) and uses.has_one_user(value) and isinstance(maker.op, Reshape | Transpose)
        ):
            value, views = maker.inputs[0], [maker, *views]
        if maker is None or not isinstance(maker.op, Elementwise) or not all(view.is_view for view in views):
            return False
        if uses.is_derived(value) or not uses.has_one_user(value) or self.core.inputs[0] is self.core.inputs[1]:
            return False
        primitives = [node.op for node in expr.walk([maker.op.formula]) if node.args]
        if len(primitives) > LONGEST_PROLOGUE or not _CHEAP.issuperset(primitives):
            return False
        sources = [x for x in maker.inputs if uses.constant_of(x) is None]
        source = next((x for x in sources if _lies_like(x.spec, value.spec)), None)
        others_broadcast = not views or all(x is source or not x.spec.shape for x in sources)
        if source is None or not others_broadcast or not all(map(uses.in_memory, sources)):
            return False
        terms = [
            expr.arg(slot, x.spec.dtype) if x is source else uses.constant_of(x) or self._argument(x)
            for x in maker.inputs
        ]
        formula = _applied(maker.op, *terms)
        for view in views:
            source = self.before.add(view.op, source)
        self.inputs[slot], self.prologues[slot] = source, Formula(formula, maker.op.dtype)
        return True

    def narrow_bias(self) -> bool:
        """Round a bias that is wider than the result, as libraries ask and as the weights have been."""
        if len(self.inputs) < 3 or self.inputs[2].spec.dtype == self.result.dtype:
            return False
        form = standard_epilogue(standard_part(self.nodes()[0].problem))
        if not (form and form.bias):
            return False
        cast = Elementwise.copying(self.inputs[2].spec.dtype, self.result.dtype)
        self.inputs[2] = self.before.add(cast, self.inputs[2])
        return True

    def nodes(self) -> tuple[Node, list[Node]]:
        """Return the Contraction's node, and the views that give its outputs the shapes that their users expect."""
        made: dict[Formula, tuple[Value, ...]] = {}
        views = []
        for value in sorted(self.outputs, key=lambda value: value.spec.shape != self.result.shape):
            formula = self.formulas[value]
            values = self.uses.maker[value].outputs if formula.reduction else (value,)
            if formula not in made:
                stored = self.result._replace(dtype=formula.dtype)
                specs = formula.reduction.infer(stored) if formula.reduction else (stored,)
                made[formula] = values if value.spec.shape == specs[0].shape else tuple(map(Value, specs))
            pairs = (pair for pair in zip(made[formula], values, strict=True) if pair[0] is not pair[1])
            views += [Node(Reshape(view.spec.shape), (source,), (view,), self.core.scope) for source, view in pairs]
        op = Contraction(self.core.op, (self.prologues[0], self.prologues[1]), tuple(made), self.folded)
        absorbed = [self.core, *(self.uses.nodes[position] for position in self.followers)]
        scopes = tuple(scope for node in absorbed for scope in node.scopes)
        outputs = tuple(value for values in made.values() for value in values)
        return Node(op, tuple(self.inputs), outputs, self.core.scope, scopes), views


class _Attaching:
    """The pass over one graph. It leaves its results in `uses.replacements`."""

    def __init__(self, graph: Graph, device: Device) -> None:
        self.uses, self.device = _Uses(graph), device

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
            reduction = _before_reshape(node, result.spec) if isinstance(node.op, REDUCTIONS) else None
            if position in uses.replacements or not uses.written.isdisjoint(node.outputs):
                fits = False
            elif reduction:
                fits = node.inputs[0] in inside and axes <= {reduction.axes}
            else:
                fits = totals.isdisjoint(node.inputs) and _continues(node, inside, result.spec)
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
        draft = _Draft(self.uses, core, followers[:1], False)
        form = standard_epilogue(draft.nodes()[0].problem)
        return form is not None and form.bias and self.uses.is_constant(draft.inputs[2])

    def _drafts(self, core: Node, followers: Sequence[int]) -> Iterator[_Draft]:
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
                draft = _Draft(self.uses, core, followers[:count], folded and count > 0)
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
            try:
                self.device.choose(node.problem, node.scope)
            except UnavailableError:
                continue
            self._read_signs_from_activations(draft)
            self.uses.required.update(draft.operands, node.outputs)
            taken = [position, *draft.followers]
            self.uses.replace(taken, min(max(taken), latest), [*draft.before, node, *views])
            return

    def _read_signs_from_activations(self, draft: _Draft) -> None:
        uses = self.uses
        for value, activation in draft.activations.items():
            for position in draft.sign_testers(value):
                uses.nodes[position] = uses.nodes[position].reading({value: activation})
                uses.maker[uses.nodes[position].outputs[0]] = uses.nodes[position]
                uses.users[activation].add(position)


def _continues(node: Node, inside: set[Value], result: Spec) -> bool:
    """Whether each element of a node's output lies where the element of the core's result that it comes from does."""
    output = node.outputs[0].spec
    if isinstance(node.op, Reshape):
        return node.is_view and result.layout == output.layout == "native" and node.inputs[0] in inside
    if not isinstance(node.op, Elementwise):
        return False
    own, others = ([x.spec for x in node.inputs if (x in inside) == wanted] for wanted in (True, False))
    in_step = all(_lies_like(spec, output) for spec in own)
    reshaped = output.shape != result.shape
    return in_step and not (reshaped and any(_shape_before_reshape(x, output, result) is None for x in others))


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
