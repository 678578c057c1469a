"""The scalar primitives that opset 18 lacks, in terms of those that it has."""

import functools
import math
from collections.abc import Callable

from minidl.ir import expr
from minidl.ir.dtypes import UINT64
from minidl.ir.expr import Expr, call, where
from minidl.ops.pointwise import has_sign_bit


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
    """BitShift takes only unsigned integers, so a negative one is inverted before and after a shift to the right."""
    signs = -(x < 0).cast(x.dtype) if name == "right_shift" and x.dtype.kind == "i" else expr.const(0, x.dtype)
    shifted = call(name, call("bitwise_xor", x, signs).cast(UINT64), count.cast(UINT64)).cast(x.dtype)
    return call("bitwise_xor", where((count >= 0) & (count < 8 * x.dtype.itemsize), shifted, 0), signs)


_SPELLINGS: dict[str, Callable[..., Expr]] = {
    "expm1": _expm1,
    "log1p": _log1p,
    "log2": lambda x: call("log", x) / math.log(2),
    "log10": lambda x: call("log", x) / math.log(10),
    "arctan2": _arctan2,
    "left_shift": functools.partial(_shift, "left_shift"),
    "right_shift": functools.partial(_shift, "right_shift"),
}


def spelt_out(formula: Expr) -> Expr:
    """Return a formula in which every primitive has an operator."""
    done: dict[Expr, Expr] = {}
    for node in expr.walk([formula]):
        args = tuple(done[operand] for operand in node.args)
        done[node] = (
            _SPELLINGS[node.op](*args) if node.op in _SPELLINGS else Expr(node.op, args, node.dtype, node.value)
        )
    return done[formula]
