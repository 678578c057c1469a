"""The table of operators. A rule's signature says how it is called.

Positional parameters are the node's inputs, as tensors. Keyword-only ones are attributes, or inputs of the same name,
as Python values: so one rule serves the opsets before and after `axes`, say, became an input. A parameter annotated
`Operand` gets a value that is known on the host as an array. A rule may also ask for `opset`, for `count`, the number
of the node's outputs, for `training`, for `device`, and for `narrow_types`: each input's type if that is a narrow one,
or else 0. It gets a subgraph as a function.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple, TypeVar

import numpy as np

from minidl.core.tensor import Tensor
from minidl.core.trace import tracing
from minidl.ir.dtypes import Array
from minidl.support.errors import ShapeError, TraceError

Operand = Annotated[Any, "a Tensor, or an array if it is known on the host"]
Rule = TypeVar("Rule", bound=Callable[..., Any])
Test = Callable[[Any], bool]

MOST_UNROLLED = 2**14


class DynamicError(TraceError):
    """A trace has met a node that must read values."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason}, so the model cannot be compiled or exported. Call it as it is.")


def read(value: Operand, name: str) -> Array:
    """Return an operand's values on the host. No gradient flows through them."""
    if isinstance(value, Tensor) and tracing.get() is not None:
        raise DynamicError(f"it needs the values of its input {name!r}, which depend on the model's inputs")
    return value.numpy() if isinstance(value, Tensor) else np.asarray(value)


class Operator(NamedTuple):
    rule: Callable[..., Any]
    parameters: Mapping[str, inspect.Parameter]
    outputs: int | None  # How many of the operator's outputs the rule gives. None means any number.
    allows: Mapping[str, Test]  # The tests for attributes of which only some values are supported.

    def takes(self, keyword: str) -> bool:
        return keyword in self.parameters and self.parameters[keyword].kind is inspect.Parameter.KEYWORD_ONLY


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, outputs: int | None = 1, **allows: Test) -> Callable[[Rule], Rule]:
    """Return a decorator that enters a rule in the table under these names."""

    def enter(rule: Rule) -> Rule:
        OPERATORS.update(dict.fromkeys(names, Operator(rule, inspect.signature(rule).parameters, outputs, allows)))
        return rule

    return enter


def enter(**rules: Callable[..., Any]) -> None:
    """Enter rules that have one output and take any value of their attributes."""
    for name, rule in rules.items():
        operator(name)(rule)


def among(*values: Any) -> Test:
    return lambda value: value in values


def unrolled(count: int, what: str, most: int = MOST_UNROLLED) -> int:
    """Return a count that a file claims, or raise if it is too large: it costs time on the host even in a trace."""
    if count > most:
        raise ShapeError(f"it asks for {count:,} {what}, but minidl's limit is {most:,}.")
    return count
