"""Putting one Contraction together: the formulas of its prologues and its epilogue, and its inputs and outputs."""

import functools
from collections.abc import Sequence

from minidl.codegen.contraction import Contraction, Formula, no_epilogue, standard_epilogue, standard_part
from minidl.codegen.fused import REDUCTIONS
from minidl.codegen.scalars import as_stored
from minidl.compiler.passes.contract.shapes import lies_like, reduction_before_reshape, shape_before_reshape
from minidl.compiler.passes.contract.uses import Uses
from minidl.core.elementwise import Elementwise
from minidl.core.movement import Reshape, Transpose
from minidl.ir import expr
from minidl.ir.dtypes import BOOL
from minidl.ir.expr import Expr
from minidl.ir.graph import Node, NodeList, Value

LONGEST_PROLOGUE = 4  # This counts primitives. A plain nest computes a prologue again for each term.
_CHEAP = {"cast", "add", "subtract", "multiply", "negative", "abs", "relu", "maximum", "minimum", "less", "where"}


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


class Draft:
    """A Contraction that is being put together from a core and some of the nodes around it."""

    def __init__(self, uses: Uses, core: Node, followers: Sequence[int], folded: bool) -> None:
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
            reduction = reduction_before_reshape(node, self.result)
            self.formulas[output] = self.formulas[node.inputs[0]]._replace(reduction=reduction)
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
            shape = shape_before_reshape(value.spec, output.spec, self.result)
            assert shape is not None
            same = (node.outputs[0] for node in self.before if (node.op, node.inputs) == (Reshape(shape), (value,)))
            value = next(same, None) or self.before.add(Reshape(shape), value)
        return self._argument(value)

    def _sign_testers(self, value: Value) -> set[int]:
        """Return the nodes that can read a ReLU's output in place of its input, which then need not be stored."""
        if value not in self.activations:
            return set()
        others = (n for n in self.uses.users[value] if n not in self.followers and n not in self.uses.replacements)
        return {position for position in others if _only_tests_sign(self.uses.nodes[position], value)}

    def read_signs_from_activations(self) -> None:
        """Have the sign testers read each ReLU's output."""
        uses = self.uses
        for value, activation in self.activations.items():
            for position in self._sign_testers(value):
                uses.nodes[position] = uses.nodes[position].reading({value: activation})
                uses.maker[uses.nodes[position].outputs[0]] = uses.nodes[position]
                uses.users[activation].add(position)

    def _is_wanted(self, value: Value) -> bool:
        """Whether anything outside the Contraction reads a value, which must then be among its outputs."""
        readers = self.uses.users[value].difference(self.followers, self._sign_testers(value))
        readers.update(*(self._sign_testers(x) for x, activation in self.activations.items() if activation is value))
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
        maker = uses.maker.get(value)
        while maker and uses.has_one_user(value) and isinstance(maker.op, Reshape | Transpose):
            value, views = maker.inputs[0], [maker, *views]
            maker = uses.maker.get(value)
        if maker is None or not isinstance(maker.op, Elementwise) or not all(view.is_view for view in views):
            return False
        if uses.is_derived(value) or not uses.has_one_user(value) or self.core.inputs[0] is self.core.inputs[1]:
            return False
        primitives = [node.op for node in expr.walk([maker.op.formula]) if node.args]
        if len(primitives) > LONGEST_PROLOGUE or not _CHEAP.issuperset(primitives):
            return False
        sources = [x for x in maker.inputs if uses.constant_of(x) is None]
        source = next((x for x in sources if lies_like(x.spec, value.spec)), None)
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
