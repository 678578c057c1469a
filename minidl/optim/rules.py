"""The update rules, with PyTorch's formulas."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

from minidl.core.elementwise import compute
from minidl.core.tensor import Tensor, Variable
from minidl.ir import expr
from minidl.ir.dtypes import FLOAT64
from minidl.ir.spec import Shape
from minidl.optim.groups import Schedule
from minidl.optim.optimizer import Optimizer, Params, StateShapes
from minidl.optim.stepping import Update
from minidl.support.arguments import flag, real
from minidl.support.errors import ArgumentError

Checks = dict[str, Callable[[Any], Any]]


def _is_used(option: float | Tensor) -> bool:
    """Whether an option is not 0. Any other float comes as a traced number, so that it can change for nothing."""
    return isinstance(option, Tensor) or option != 0


def _plus_scaled(a: Tensor, factor: Any, b: Tensor) -> Tensor:
    return compute(lambda a, factor, b: a + factor * b, a, factor, b)


def _decayed(gradient: Tensor, decay: float, weight: Tensor) -> Tensor:
    return _plus_scaled(gradient, decay, weight) if _is_used(decay) else gradient


def _descent(weight: Tensor, lr: Tensor, direction: Tensor) -> Tensor:
    return compute(lambda w, lr, g: w - lr * g, weight, lr, direction)


def _over_root(gradient: Tensor, square: Tensor, eps: float) -> Tensor:
    return compute(lambda g, v, eps: g / (expr.call("sqrt", v) + eps), gradient, square, eps)


def _mean_square(old: Tensor, gradient: Tensor, kept: float) -> Tensor:
    return compute(lambda v, g, kept, rest: v * kept + g * g * rest, old, gradient, kept, 1 - kept)


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum and weight decay."""

    _checks: ClassVar[Checks] = {
        "momentum": partial(real, "momentum"),
        "weight_decay": partial(real, "weight_decay"),
        "nesterov": partial(flag, "nesterov"),
    }

    def __init__(
        self, params: Params, lr: float | Schedule, momentum: float = 0, weight_decay: float = 0, nesterov: bool = False
    ) -> None:
        if nesterov and not momentum:
            raise ArgumentError("nesterov=True needs a momentum above 0, such as momentum=0.9.")
        super().__init__(params, lr, momentum=momentum, weight_decay=weight_decay, nesterov=nesterov)

    def state_shapes(self, shape: Shape, options: Mapping[str, Any]) -> StateShapes:
        return {"velocity": shape} if options["momentum"] else {}

    @classmethod
    def update(
        cls, weight: Tensor, gradient: Tensor, lr: Tensor, state: Mapping[str, Variable], **options: Any
    ) -> Update:
        new = {}
        gradient = _decayed(gradient, options["weight_decay"], weight)
        if _is_used(options["momentum"]):
            new["velocity"] = velocity = _plus_scaled(gradient, options["momentum"], state["velocity"])
            gradient = _plus_scaled(gradient, options["momentum"], velocity) if options["nesterov"] else velocity
        return _descent(weight, lr, gradient), new


def _betas(betas: Any) -> tuple[float, float]:
    if not isinstance(betas, tuple | list) or len(betas) != 2 or any(real("a beta", beta) >= 1 for beta in betas):
        raise ArgumentError(f"betas are two numbers from 0 up to, but not including, 1, but got {betas!r}.")
    return float(betas[0]), float(betas[1])


class Adam(Optimizer):
    """Adam. Weight decay is added to the gradient."""

    _checks: ClassVar[Checks] = {
        "betas": _betas,
        "eps": partial(real, "eps"),
        "weight_decay": partial(real, "weight_decay"),
    }
    _decoupled = False

    def __init__(
        self,
        params: Params,
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, lr, betas=betas, eps=eps, weight_decay=weight_decay)

    def state_shapes(self, shape: Shape, options: Mapping[str, Any]) -> StateShapes:
        return {"mean": shape, "square": shape, "count": int}

    @classmethod
    def update(
        cls, weight: Tensor, gradient: Tensor, lr: Tensor, state: Mapping[str, Variable], **options: Any
    ) -> Update:
        (beta1, beta2), decay = options["betas"], options["weight_decay"]
        start = weight
        if not cls._decoupled:
            gradient = _decayed(gradient, decay, weight)
        elif _is_used(decay):
            start = compute(lambda w, lr, decay: w * (1 - lr * decay), weight, lr, decay)
        count = state["count"] + 1
        mean = compute(lambda m, g, rest: m + (g - m) * rest, state["mean"], gradient, 1 - beta1)
        square = _mean_square(state["square"], gradient, beta2)
        # The corrections are formed in float64, where 1 - 0.999 keeps its digits.
        first, second = ((1 - beta ** count.astype(FLOAT64)).astype(lr.dtype) for beta in (beta1, beta2))

        def stepped(*terms: expr.Expr) -> expr.Expr:
            w, m, v, lr, first, second, eps = terms
            return w - lr / first * m / (expr.call("sqrt", v / second) + eps)

        moved = compute(stepped, start, mean, square, lr, first, second, options["eps"])
        return moved, {"count": count, "mean": mean, "square": square}


class AdamW(Adam):
    """Adam with weight decay applied to the weights themselves."""

    _decoupled = True

    def __init__(
        self,
        params: Params,
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)


class RMSProp(Optimizer):
    """Divides the gradient by the root of its running mean square or, if `centered`, of its running variance."""

    _checks: ClassVar[Checks] = {
        "alpha": partial(real, "alpha", most=1),
        "centered": partial(flag, "centered"),
        **{name: partial(real, name) for name in ("eps", "weight_decay", "momentum")},
    }

    def __init__(
        self,
        params: Params,
        lr: float | Schedule = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
    ) -> None:
        options = {"alpha": alpha, "eps": eps, "weight_decay": weight_decay, "momentum": momentum, "centered": centered}
        super().__init__(params, lr, **options)

    def state_shapes(self, shape: Shape, options: Mapping[str, Any]) -> StateShapes:
        needed = {"square": True, "mean": options["centered"], "velocity": options["momentum"]}
        return {name: shape for name in needed if needed[name]}

    @classmethod
    def update(
        cls, weight: Tensor, gradient: Tensor, lr: Tensor, state: Mapping[str, Variable], **options: Any
    ) -> Update:
        gradient = _decayed(gradient, options["weight_decay"], weight)
        square = _mean_square(state["square"], gradient, options["alpha"])
        new = {"square": square}
        if options["centered"]:
            mean = _plus_scaled(state["mean"], 1 - options["alpha"], gradient - state["mean"])
            new["mean"] = mean
            # Rounding can take the variance below zero.
            square = compute(lambda v, m: expr.call("maximum", v - m * m, 0), square, mean)
        direction = _over_root(gradient, square, options["eps"])
        if _is_used(options["momentum"]):
            direction = _plus_scaled(direction, options["momentum"], state["velocity"])
            new["velocity"] = direction
        return _descent(weight, lr, direction), new


class AdaGrad(Optimizer):
    """Divides the gradient by the root of the sum of its squares, and the rate by `1 + lr_decay × steps taken`."""

    _checks: ClassVar[Checks] = {
        name: partial(real, name) for name in ("lr_decay", "weight_decay", "initial_accumulator_value", "eps")
    }

    def __init__(
        self,
        params: Params,
        lr: float | Schedule = 0.01,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
    ) -> None:
        options = {"lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps}
        super().__init__(params, lr, initial_accumulator_value=initial_accumulator_value, **options)

    def state_shapes(self, shape: Shape, options: Mapping[str, Any]) -> StateShapes:
        return {"sum": shape, "count": int}

    @classmethod
    def update(
        cls, weight: Tensor, gradient: Tensor, lr: Tensor, state: Mapping[str, Variable], **options: Any
    ) -> Update:
        gradient, count = _decayed(gradient, options["weight_decay"], weight), state["count"]
        total = compute(lambda total, g: total + g * g, state["sum"], gradient)
        direction = _over_root(gradient, total + options["initial_accumulator_value"], options["eps"])
        lr = compute(lambda lr, n, decay: lr / (1 + n * decay), lr, count, options["lr_decay"])
        return _descent(weight, lr, direction), {"count": count + 1, "sum": total}
