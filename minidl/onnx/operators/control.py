"""If, Scan and Loop: on `md.cond` and `md.scan` where the shapes are static, and otherwise step by step in Python."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from minidl import ops
from minidl.core import shapes
from minidl.core.tensor import Tensor
from minidl.core.trace import tracing
from minidl.ir.dtypes import INT64
from minidl.onnx.operators.sequences import TensorList
from minidl.onnx.operators.table import MOST_UNROLLED, DynamicError, Operand, operator
from minidl.ops.control import cond, scan
from minidl.ops.manipulation import moveaxis
from minidl.support.errors import ShapeError, TraceError

_T = TypeVar("_T")


class Body(Protocol):
    """A subgraph, with the values around it. Its own may be tensors, or arrays if they are known on the host."""

    def __call__(self, *inputs: Any) -> list[Any]: ...

    def tensors(self, values: Sequence[Any]) -> list[Tensor]: ...


def _static_if_possible(static: Callable[[], _T], dynamic: Callable[[], _T]) -> _T:
    """Return the first function's result or, if values decide its shapes, that of the second, which reads them."""
    try:
        return static()
    except (ShapeError, TraceError) as error:
        if tracing.get() is not None:
            raise DynamicError(f"values decide its shapes or its steps ({error.args[0].rstrip('.')})") from None
    return dynamic()


# A rule that asks for `training` never runs on the host while a model is loaded, where a loop might not end.
@operator("If", outputs=None)
def _if(condition: Operand, *, then_branch: Body, else_branch: Body, training: bool) -> list[Any]:
    def chosen() -> list[Any]:
        return then_branch() if condition else else_branch()

    if isinstance(condition, np.ndarray):
        return chosen()
    branches = [lambda body=body: body.tensors(body()) for body in (then_branch, else_branch)]
    return _static_if_possible(lambda: list(cond(condition, *branches)), chosen)


def _stacked(rows: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return [ops.stack(each) for each in zip(*rows, strict=True)]


@operator("Scan", outputs=None)
def _scan(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    training: bool,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Tensor]:
    carries, xs = list(inputs[:-num_scan_inputs]), list(inputs[-num_scan_inputs:])
    for n, axis in enumerate(scan_input_axes):
        xs[n] = moveaxis(xs[n], axis, 0)
    for n, is_reversed in enumerate(scan_input_directions):
        xs[n] = xs[n][::-1] if is_reversed else xs[n]

    def step(old: list[Tensor], rows: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = body.tensors(body(*old, *rows))
        return results[: len(old)], results[len(old) :]

    def in_python() -> tuple[list[Tensor], list[Tensor]]:
        last, results = carries, []
        for rows in zip(*xs, strict=True):
            last, ys = step(last, rows)
            results.append(ys)
        return last, _stacked(results)

    last, ys = _static_if_possible(lambda: scan(step, carries, xs), in_python)
    for n, is_reversed in enumerate(scan_output_directions):
        ys[n] = ys[n][::-1] if is_reversed else ys[n]
    for n, axis in enumerate(scan_output_axes):
        ys[n] = moveaxis(ys[n], 0, axis)
    return [*last, *ys]


class _Loop:
    """One Loop node. Its body goes from (step, whether to go on, *carries) to (whether to go on, *carries, *rows)."""

    def __init__(self, body: Body, count: Any, going: Any, carries: Sequence[Tensor], has_rows: bool) -> None:
        self.body, self.count, self.carries, self.has_rows = body, count, list(carries), has_rows
        self.may_stop, self.going = going is not None, np.array(True) if going is None else going

    def _step(self, number: Any, carries: Sequence[Any]) -> tuple[Any, list[Any], list[Tensor]]:
        going, *results = self.body(number, np.array(True), *carries)
        carries, rows = results[: len(carries)], self.body.tensors(results[len(carries) :])
        return going if self.may_stop else self.going, carries, rows

    def _first_number(self) -> Tensor:
        return self.body.tensors([np.zeros((), INT64)])[0]

    def _all_steps(self, count: int) -> list[Tensor]:
        """Return the results of a loop that cannot stop early."""

        def step(state: Any, _: None) -> Any:
            going, carries, rows = self._step(*state)
            if count and not (isinstance(going, np.ndarray) and going):
                raise TraceError("its body decides when to stop.")
            return (state[0] + 1, self.body.tensors(carries)), rows

        (_, last), stacks = scan(step, (self._first_number(), self.carries), length=count)
        return [*last, *stacks]

    def _until_stopped(self, count: int) -> list[Tensor]:
        """Return the last carries. The steps after it has stopped only pass them on."""

        def step(number: Tensor, carries: list[Tensor]) -> list[Tensor]:
            going, carries, rows = self._step(number, carries)
            if rows:
                raise TraceError("its body decides how many rows it gives.")
            going, *carries = self.body.tensors([going, *carries])
            return [going.reshape(()), *carries]

        def if_going(state: Any, _: None) -> Any:
            number, (going, *carries) = state
            return (number + 1, cond(going, lambda: step(number, carries), lambda: [going, *carries])), None

        first = [self.body.tensors([self.going])[0].reshape(()), *self.carries]
        return list(scan(if_going, (self._first_number(), first), length=count)[0][1][1:])

    def static(self) -> list[Tensor]:
        if not isinstance(self.count, np.ndarray):
            raise TraceError("it has no fixed number of steps.")
        count = max(int(self.count.item()), 0)
        grows = any(isinstance(carry, TensorList) for carry in self.carries)
        if grows and count > MOST_UNROLLED:
            raise TraceError("it has too many steps to write out.")
        if grows or not (count or self.has_rows):
            return self.in_python()
        try:
            if isinstance(self.going, np.ndarray):
                return self._all_steps(count if self.going else 0)
        except TraceError:
            pass
        if count > MOST_UNROLLED:
            raise TraceError("its body decides when to stop.")
        return self._until_stopped(count)

    def in_python(self) -> list[Any]:
        count = np.inf if self.count is None else self.count.item()
        going, carries, results = self.going, self.carries, list[list[Tensor]]()
        while len(results) < count and going:
            going, carries, rows = self._step(np.array(len(results), INT64), carries)
            results.append(rows)
        if results or not self.has_rows:
            return [*carries, *_stacked(results)]
        _, _, rows = self._step(np.array(0, INT64), carries)  # This is only for their shapes.
        return [*carries, *(shapes.full((0, *row.shape), 0, row.dtype, row._device) for row in rows)]


@operator("Loop", outputs=None)
def _loop(going: Operand = None, *carries: Tensor, body: Body, training: bool, count: int, m: Operand = None) -> Any:
    loop = _Loop(body, m, going, carries, has_rows=count > len(carries))
    return _static_if_possible(loop.static, loop.in_python)
