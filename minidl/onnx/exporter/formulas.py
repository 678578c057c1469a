"""Elementwise formulas in ONNX's operators. A primitive that opset 18 lacks is decomposed into those that it has."""

import functools
import math
from collections.abc import Callable

from minidl.core.elementwise import Elementwise
from minidl.ir import expr
from minidl.ir.dtypes import BOOL, FLOATS, INT32, UINT64, DType
from minidl.ir.expr import Expr, call, where
from minidl.onnx.exporter.tracing import Term, batch_dependent
from minidl.onnx.exporter.writer import Writer
from minidl.ops.pointwise import has_sign_bit

_RENAMED = {"subtract": "Sub", "multiply": "Mul", "divide": "Div", "remainder": "Mod", "power": "Pow"}
_RENAMED |= {"maximum": "Max", "minimum": "Min", "negative": "Neg", "invert": "BitwiseNot", "less_equal": "LessOrEqual"}


def _expm1(x: Expr) -> Expr:
    t = call("tanh", x * 0.5)
    return where(call("abs", x) < 0.5, 2 * t / (1 - t), call("exp", x) - 1)


def _log1p(x: Expr) -> Expr:
    rounded = 1 + x
    return call("log", rounded) + where(call("abs", x) < 0.5, (x - (rounded - 1)) / rounded, 0)


def _arctan2(y: Expr, x: Expr) -> Expr:
    angle = Expr("atan", (call("abs", where(y.equals(0), 0, y / x)),), y.dtype)
    return where(has_sign_bit(x), math.pi - angle, angle) * where(has_sign_bit(y), -1.0, 1.0)


def _shift(name: str, x: Expr, count: Expr) -> Expr:
    """Return a shift. BitShift is unsigned, so a negative integer is inverted before and after one to the right."""
    signs = -(x < 0).cast(x.dtype) if name == "right_shift" and x.dtype.kind == "i" else expr.const(0, x.dtype)
    shifted = call(name, call("bitwise_xor", x, signs).cast(UINT64), count.cast(UINT64)).cast(x.dtype)
    return call("bitwise_xor", where((count >= 0) & (count < 8 * x.dtype.itemsize), shifted, 0), signs)


_DECOMPOSITIONS: dict[str, Callable[..., Expr]] = {
    "expm1": _expm1,
    "log1p": _log1p,
    "log2": lambda x: call("log", x) / math.log(2),
    "log10": lambda x: call("log", x) / math.log(10),
    "arctan2": _arctan2,
    "left_shift": functools.partial(_shift, "left_shift"),
    "right_shift": functools.partial(_shift, "right_shift"),
}


def _decomposed(formula: Expr) -> Expr:
    """Return a formula in which every primitive has an operator."""
    done: dict[Expr, Expr] = {}
    for node in expr.walk([formula]):
        args = tuple(done[operand] for operand in node.args)
        done[node] = (
            _DECOMPOSITIONS[node.op](*args)
            if node.op in _DECOMPOSITIONS
            else Expr(node.op, args, node.dtype, node.value)
        )
    return done[formula]


def _primitive(name: str, dtype: DType, args: list[str], w: Writer) -> str:
    """Write a scalar primitive on operands of `dtype`, and return its name."""
    if name == "remainder" and dtype in FLOATS:  # Before opset 28, Mod of floats has the sign of the dividend.
        rest, zero = w.node("Mod", *args, fmod=1), w.constant(0, dtype)
        differs = w.node("Less", w.node("Mul", rest, w.node("Sign", args[1])), zero)
        return w.node("Where", differs, w.node("Add", rest, args[1]), rest)
    if name == "floor_divide":
        exact = w.node("Div", w.node("Sub", args[0], _primitive("remainder", dtype, args, w)), args[1])
        return w.node("Round", exact) if dtype in FLOATS else exact
    if name in ("left_shift", "right_shift"):
        return w.node("BitShift", *args, direction=name.removesuffix("_shift").upper())
    if name == "relu" and dtype not in FLOATS:
        return w.node("Max", *args, w.constant(0, dtype))
    return w.node(_RENAMED.get(name, name.removeprefix("logical_").title().replace("_", "")), *args)


def write_formula(op: Elementwise, term: Term, w: Writer) -> str:
    """Write a node for each step of a formula, and return the name of its result."""
    walks = [list(expr.walk([_decomposed(each.formula)])) for each in term.ops]
    if len({tuple(part.op for part in walk) for walk in walks}) > 1:
        raise batch_dependent("a formula differs between batch sizes")
    names: dict[expr.Expr, str] = {}
    for part, *others in zip(*walks, strict=True):
        args = [names[operand] for operand in part.args]
        if part.op == "arg":
            names[part] = w.cast(w[term.args[part.value]], term.args[part.value].dtype, part.dtype)
        elif part.op == "const":
            names[part] = w.number([expr.constant_value(each) for each in (part, *others)], part.dtype)
        elif part.op == "cast":
            names[part] = w.cast(w.cast(args[0], part.args[0].dtype, part.value), part.value, part.dtype)
        else:  # ONNX has no arithmetic on bools, and runtimes have little on narrow integers
            own, first = part.args[-1].dtype, int(part.op == "where")
            wide = INT32 if own.itemsize < 4 and not part.op.startswith("logical") else own
            args[first:] = [w.cast(arg, own, wide) for arg in args[first:]]
            compares = part.op in ("less", "less_equal", "equal")
            names[part] = w.cast(_primitive(part.op, wide, args, w), BOOL if compares else wide, part.dtype)
    return w.cast(names[walks[0][-1]], op.formula.dtype, op.dtype)
