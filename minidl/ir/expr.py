"""Scalar expressions, and the table of primitives that gives each its NumPy function and its gradient rule."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from minidl.ir.dtypes import BOOL, FLOAT32, FLOATS, HALVES, INT32, DType, promoted, widened
from minidl.support.errors import DTypeError


class Expr:
    """One node of an expression. Equal expressions are one object, so `==` is identity and sharing is automatic.

    `op` is a primitive's name, or "arg" (`value` is the operand's position), "const" (`value` is its `repr`, which
    tells -0.0 from 0.0 and equals itself for NaN) or "cast" (`value` is the dtype to round to).
    """

    __slots__ = ("__weakref__", "args", "dtype", "op", "value")
    op: str
    args: tuple[Expr, ...]
    dtype: DType
    value: Any

    def __new__(cls, op: str, args: tuple[Expr, ...], dtype: DType, value: Hashable = None) -> Expr:
        key = (op, args, dtype, value)
        expr = _interned.get(key)
        if expr is None:
            expr = _interned[key] = super().__new__(cls)
            expr.op, expr.args, expr.dtype, expr.value = key
        return expr

    def __repr__(self) -> str:
        if self.op in ("arg", "const"):
            return f"x{self.value}" if self.op == "arg" else str(self.value)
        return f"{self.value if self.op == 'cast' else self.op}({', '.join(map(repr, self.args))})"

    def cast(self, dtype: DType) -> Expr:
        """Return this value converted to `dtype`. A cast to a 16-bit float rounds, but is held as float32."""
        return self if dtype == self.dtype else Expr("cast", (self,), widened(dtype), dtype)

    # fmt: off
    def __add__(self, other: Term) -> Expr: return call("add", self, other)
    def __radd__(self, other: Term) -> Expr: return call("add", other, self)
    def __sub__(self, other: Term) -> Expr: return call("subtract", self, other)
    def __rsub__(self, other: Term) -> Expr: return call("subtract", other, self)
    def __mul__(self, other: Term) -> Expr: return call("multiply", self, other)
    def __rmul__(self, other: Term) -> Expr: return call("multiply", other, self)
    def __truediv__(self, other: Term) -> Expr: return call("divide", self, other)
    def __rtruediv__(self, other: Term) -> Expr: return call("divide", other, self)
    def __neg__(self) -> Expr: return call("negative", self)
    def __lt__(self, other: Term) -> Expr: return call("less", self, other)
    def __le__(self, other: Term) -> Expr: return call("less_equal", self, other)
    def __gt__(self, other: Term) -> Expr: return call("less", other, self)
    def __ge__(self, other: Term) -> Expr: return call("less_equal", other, self)
    def equals(self, other: Term) -> Expr: return call("equal", self, other)
    def __and__(self, other: Term) -> Expr: return call("logical_and", self, other)
    def __or__(self, other: Term) -> Expr: return call("logical_or", self, other)
    def __invert__(self) -> Expr: return call("logical_not", self)
    # fmt: on


Term = Expr | float
_GUARD = "guard"  # The `value` of a "where" that `unless_zero` has made. Only its derivative differs.
FUSED = "fused"  # The `value` of an "add" that `multiply_add` has made.
_interned: WeakValueDictionary[Hashable, Expr] = WeakValueDictionary()


@functools.lru_cache(maxsize=1024)
def arg(position: int, dtype: DType) -> Expr:
    """Return the expression that reads the operand at this position."""
    return Expr("arg", (), widened(dtype), position)


def const(value: float, dtype: DType) -> Expr:
    """Return a constant, rounded to the type in which `dtype` is computed."""
    return _const(value, dtype, repr(value)) if type(value) in (int, float) else _const.__wrapped__(value, dtype, "")


@functools.lru_cache(maxsize=1024)
def _const(value: float, dtype: DType, spelling: str) -> Expr:
    """The `spelling` tells apart the numbers that are equal as keys, such as -0.0 and 0.0."""
    with np.errstate(over="ignore"):
        return Expr("const", (), widened(dtype), repr(widened(dtype).type(value).item()))


def constant_value(expr: Expr) -> float:
    """Return the Python number that a constant stands for."""
    if expr.dtype in FLOATS:
        return float(expr.value)
    return expr.value == "True" if expr.dtype == BOOL else int(expr.value)


def is_trivial(constant: Expr) -> bool:
    """Return whether a constant is one that simplifies the code around it: a bool, 0, ±1, an infinity or NaN."""
    value = constant_value(constant)
    return value in (0, 1, -1) or not math.isfinite(value)


def where(condition: Expr, then: Term, otherwise: Term) -> Expr:
    """Return `then` where the condition holds and `otherwise` elsewhere, promoted to one type."""
    branches = _unified((then, otherwise), floating=False)
    return Expr("where", (condition.cast(BOOL), *branches), branches[0].dtype)


def call(name: str, *terms: Term) -> Expr:
    """Return a primitive applied to the terms, which are first promoted to one type."""
    kind = PRIMITIVES[name].kind
    args = _unified(terms, floating=kind == "float")
    if kind == "bits" and args[0].dtype in FLOATS:
        raise DTypeError(f"{name} needs integers or bools, but got {args[0].dtype}. Compare first, or use astype.")
    if kind == "bits" and args[0].dtype == BOOL:
        if name not in _OF_BOOLS:
            return call(name, *(x.cast(INT32) for x in args))
        name = _OF_BOOLS[name]
    if kind == "logic" and args[0].dtype != BOOL:
        raise DTypeError(f"{name} needs bool operands, but got {args[0].dtype}. Compare first, or use astype('bool').")
    if kind == "number" and args[0].dtype == BOOL:
        raise DTypeError(f"{name} is not defined on bools. Convert first, with astype('int32').")
    return Expr(name, args, BOOL if kind == "compare" else args[0].dtype)


def attains(x: Expr, extreme: Expr) -> Expr:
    """Return whether `x` equals the maximum or minimum of the values that it is among. A NaN always does."""
    return x.equals(extreme) | ~x.equals(x)


def is_finite(x: Expr) -> Expr:
    """Return whether `x` is neither infinite nor NaN."""
    return call("abs", x) < math.inf


def multiply_add(a: Term, b: Term, c: Term) -> Expr:
    """Return `a * b + c`, which a device may compute with one instruction and one rounding."""
    total = call("multiply", a, b) + c
    return Expr("add", total.args, total.dtype, FUSED)


def unless_zero(gradient: Expr, product: Expr) -> Expr:
    """Return a gradient's product with a derivative, or 0 where the gradient is 0, even if that product is NaN.

    This keeps a value that was masked or not selected, and so has a gradient of 0, out of every other gradient. A
    gradient may also be 0 by chance, so its own derivative is that of the product, wherever that is not NaN.
    """
    chosen = where(gradient.equals(0), 0, product)
    return Expr("where", chosen.args, chosen.dtype, _GUARD)


def _unified(terms: Sequence[Term], floating: bool) -> tuple[Expr, ...]:
    """Return the terms as expressions of one type, which is a float type if `floating`."""
    dtypes = [term.dtype for term in terms if isinstance(term, Expr)]
    if floating or not dtypes or any(isinstance(term, float) for term in terms):
        dtypes.append(FLOAT32)
    dtype = promoted(dtypes)
    return tuple(term.cast(dtype) if isinstance(term, Expr) else const(term, dtype) for term in terms)


class Primitive(NamedTuple):
    """An elementwise operation. A device's kernels spell each one under its name in `PRIMITIVES`.

    `kind` says what it takes: "any" type, a "number" (no bools), a "float" (integers are converted), "logic" (bools),
    "bits" (no floats), or it is a "compare", which gives a bool. `gradient(g, y, *operands)` returns each operand's
    gradient, from the result `y` and its gradient `g`. Without that rule, the gradients are zero.
    """

    kind: str
    numpy: Callable[..., Any]
    gradient: Callable[..., tuple[Expr | None, ...]] | None = None


def _extremum_gradients(g: Expr, tied: Expr, first_wins: Expr, second_wins: Expr) -> tuple[Expr, ...]:
    """Return the gradients of a maximum or a minimum: all of `g` goes to the winner, and half to each in a tie."""
    return tuple(where(tied, g * 0.5, where(wins, g, 0)) for wins in (first_wins, second_wins))


def _power_gradients(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Return the gradients of `a ** b`, with PyTorch's zeros where the formulas would multiply 0 by infinity."""
    by_base = unless_zero(b, g * b * call("power", a, b - 1))
    return by_base, where(a.equals(0) & (b >= 0), 0, g * y * call("log", a))


def _angle_gradients(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Return the gradients of the angle of the point (b, a), with PyTorch's zeros at the origin."""
    square = a * a + b * b
    scaled = g / where(square.equals(0), math.inf, square)
    return scaled * b, -scaled * a


PRIMITIVES: dict[str, Primitive] = {
    "add": Primitive("any", np.add, lambda g, y, a, b: (g, g)),
    "subtract": Primitive("number", np.subtract, lambda g, y, a, b: (g, -g)),
    "multiply": Primitive("any", np.multiply, lambda g, y, a, b: (g * b, g * a)),
    "divide": Primitive("float", np.divide, lambda g, y, a, b: (g / b, -g * y / b)),
    "floor_divide": Primitive("number", np.floor_divide),
    "remainder": Primitive("number", np.remainder, lambda g, y, a, b: (g, -g * call("floor_divide", a, b))),
    "power": Primitive("float", np.power, _power_gradients),
    "maximum": Primitive("any", np.maximum, lambda g, y, a, b: _extremum_gradients(g, a.equals(b), a > b, b > a)),
    "minimum": Primitive("any", np.minimum, lambda g, y, a, b: _extremum_gradients(g, a.equals(b), a < b, b < a)),
    "negative": Primitive("number", np.negative, lambda g, y, a: (-g,)),
    "abs": Primitive("number", np.abs, lambda g, y, a: (where(a > 0, g, where(a < 0, -g, 0)),)),
    "relu": Primitive("number", lambda a, **out: np.maximum(a, 0, **out), lambda g, y, a: (where(a > 0, g, 0),)),
    "floor": Primitive("float", np.floor),
    "sqrt": Primitive("float", np.sqrt, lambda g, y, a: (g * 0.5 / y,)),
    "exp": Primitive("float", np.exp, lambda g, y, a: (g * y,)),
    "log": Primitive("float", np.log, lambda g, y, a: (g / a,)),
    "expm1": Primitive("float", np.expm1, lambda g, y, a: (g * call("exp", a),)),
    "log1p": Primitive("float", np.log1p, lambda g, y, a: (g / (1 + a),)),
    "log2": Primitive("float", np.log2, lambda g, y, a: (g / (a * math.log(2)),)),
    "log10": Primitive("float", np.log10, lambda g, y, a: (g / (a * math.log(10)),)),
    "arctan2": Primitive("float", np.arctan2, _angle_gradients),
    "sin": Primitive("float", np.sin, lambda g, y, a: (g * call("cos", a),)),
    "cos": Primitive("float", np.cos, lambda g, y, a: (-g * call("sin", a),)),
    "tanh": Primitive("float", np.tanh, lambda g, y, a: (g * (1 - y * y),)),
    "sigmoid": Primitive(
        "float", lambda a, **out: np.divide(1, 1 + np.exp(-a), **out), lambda g, y, a: (g * y * (1 - y),)
    ),
    "less": Primitive("compare", np.less),
    "less_equal": Primitive("compare", np.less_equal),
    "equal": Primitive("compare", np.equal),
    "logical_and": Primitive("logic", np.logical_and),
    "logical_or": Primitive("logic", np.logical_or),
    "logical_not": Primitive("logic", np.logical_not),
    "bitwise_and": Primitive("bits", np.bitwise_and),
    "bitwise_or": Primitive("bits", np.bitwise_or),
    "bitwise_xor": Primitive("bits", np.bitwise_xor),
    "invert": Primitive("bits", np.invert),
    "left_shift": Primitive("bits", np.left_shift),
    "right_shift": Primitive("bits", np.right_shift),
}
TRANSCENDENTALS = frozenset(
    {"exp", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "arctan2", "tanh", "sigmoid"}
)
_OF_BOOLS = {
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "bitwise_xor",
    "invert": "logical_not",
}

# The gradient rules of these only pass on, negate or drop the gradient. All others multiply it by a derivative.
_BOUNDED_DERIVATIVES = {"add", "subtract", "negative", "abs", "relu", "maximum", "minimum"}


def _operand_gradients(node: Expr, g: Expr) -> Sequence[Expr | None]:
    """Return the gradient of each of a node's operands from the node's own, or None for one that has none."""
    if node.op == "cast":
        return [g.cast(node.args[0].dtype)]
    if node.op == "where":
        condition, _, otherwise = node.args
        blocked = condition & ~otherwise.equals(otherwise) if node.value == _GUARD else condition
        return [None, where(condition, g, 0), where(blocked, 0, g)]
    rule = PRIMITIVES[node.op].gradient
    if rule is None:
        return [const(0, g.dtype)] * len(node.args)
    parts = rule(g, node, *node.args)
    constants = [constant_value(operand) for operand in node.args if operand.op == "const"]
    scales_by_a_constant = node.op == "multiply" and any(map(math.isfinite, constants))
    if node.op in _BOUNDED_DERIVATIVES or scales_by_a_constant:
        return parts
    return [None if part is None else unless_zero(g, part) for part in parts]


def walk(roots: Iterable[Expr]) -> Iterator[Expr]:
    """Yield every node under `roots` once, each after its operands."""
    seen: set[Expr] = set()
    path: list[Expr] = []  # The way down from a root.
    operands = [iter(list(roots))]  # What is left to visit at each depth.
    while operands:
        for expr in operands[-1]:
            if expr not in seen:
                seen.add(expr)
                if expr.args:
                    path.append(expr)
                    operands.append(iter(expr.args))
                    break
                yield expr
        else:
            operands.pop()
            if path:
                yield path.pop()


@functools.lru_cache(maxsize=1024)
def nodes_of(root: Expr) -> tuple[Expr, ...]:
    """Return `walk([root])`, for a formula that is met again and again."""
    return tuple(walk([root]))


def substitute(root: Expr, replacements: dict[Expr, Expr]) -> Expr:
    """Return the expression with each key of `replacements` replaced by its value."""
    done = dict(replacements)
    for expr in nodes_of(root):
        if expr not in done:
            done[expr] = Expr(expr.op, tuple(map(done.__getitem__, expr.args)), expr.dtype, expr.value)
    return done[root]


@functools.lru_cache(maxsize=4096)
def compact(root: Expr) -> tuple[Expr, tuple[int, ...]]:
    """Return the expression with its operands renumbered from zero, and the positions that they had."""
    used = sorted((expr for expr in walk([root]) if expr.op == "arg"), key=lambda expr: expr.value)
    renumbered = substitute(root, {expr: arg(position, expr.dtype) for position, expr in enumerate(used)})
    return renumbered, tuple(expr.value for expr in used)


@functools.lru_cache(maxsize=4096)
def gradients(root: Expr, count: int) -> dict[int, Expr]:
    """Return, by position, the gradient of each of the `count` operands that has one.

    In these expressions, the gradient of the result is operand number `count`.
    """
    found = backpropagate({root: arg(count, root.dtype)})
    return {expr.value: gradient for expr, gradient in found.items() if expr.op == "arg" and expr.dtype in FLOATS}


def backpropagate(seeds: dict[Expr, Expr]) -> dict[Expr, Expr]:
    """Return the gradient of every node under some results, given each result's own."""
    found = dict(seeds)
    for expr in reversed(list(walk(seeds))):
        if expr not in found or expr.dtype not in FLOATS or not expr.args:
            continue
        for operand, part in zip(expr.args, _operand_gradients(expr, found[expr]), strict=True):
            if part is not None and operand.dtype in FLOATS:
                found[operand] = found[operand] + part if operand in found else part
    return found


def rounds(expr: Expr) -> bool:
    """Return whether this node is a rounding to a 16-bit float."""
    return expr.op == "cast" and expr.value in HALVES
