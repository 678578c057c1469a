"""Giving a Variable, once, the order in memory that its first convolution asks for.

A Variable starts row-major, since nothing tells what it is for. Were it to stay so, a filter would be copied at every
step, and its gradient copied back.
"""

from collections.abc import Callable

from minidl.core.alarms import ring
from minidl.core.tensor import Tensor, Variable
from minidl.ir.layout import Order
from minidl.support.forks import Lock
from minidl.support.interrupts import uninterrupted

_reordering = Lock()
moves = 0  # A call that sees this change while it runs may have taken a new buffer for an old layout.


def adopt_order(variable: Variable, order: Order, copied: Callable[[Tensor, Order], Tensor]) -> None:
    """Move a row-major Variable and its optimiser state to buffers in this order. Their values do not change.

    Compiled functions that use the old buffers are traced again. One that another library shares must stay as it is.
    """
    global moves
    if not _would_change(variable, order):
        return
    slots = [slot for state in variable._slots.values() for slot in state.values() if slot.shape == variable.shape]
    with _reordering:
        for each in (*slots, variable):
            if _would_change(each, order):
                moved = copied(each, order)
                with uninterrupted():
                    moves += 1
                    each._buffer = moved._buffer
                    each._spec = moved._spec  # Another thread that sees this spec goes on without taking the lock.
                    ring(each)


def _would_change(variable: Variable, order: Order) -> bool:
    spec = variable._spec
    return spec.layout == "native" and not variable._exported and spec.in_order(order) != spec
