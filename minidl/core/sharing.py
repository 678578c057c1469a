"""Views in plain mode: which memory they share with their base, and when they stop sharing it."""

import weakref

from minidl.core.tensor import Tensor, Variable
from minidl.ir.spec import Spec

# A slice is copied if it would keep alive more than this many bytes that it does not use, and is so small a part of
# its base that the copy costs little beside making the base.
MOST_WASTED_BYTES = 2**22
LEAST_FRACTION = 1 / 8


def wastes_memory(view: Spec, held_bytes: int) -> bool:
    """Return whether a view is better copied than left to keep so many bytes alive."""
    used = view.distinct_bytes if held_bytes > MOST_WASTED_BYTES else held_bytes
    return held_bytes - used > MOST_WASTED_BYTES and used < LEAST_FRACTION * held_bytes


def borrow(view: Tensor, base: Tensor) -> None:
    """Note that a new tensor lies in the buffer of `base`.

    A Tensor never changes, so one in a Variable's buffer only borrows it, until the Variable is next written.
    """
    lender = base if isinstance(base, Variable) else base._lender
    if lender is not None:
        view._lender, borrowers, number = lender, lender._borrowers, view._id
        borrowers[number] = weakref.ref(view, lambda _: borrowers.pop(number, None))
        if lender._exported:  # Another library can write to it without notice.
            detach(view)


def detach(view: Tensor) -> None:
    """Give a tensor that borrows a Variable's buffer a copy of its own."""
    if (lender := view._lender) is not None:
        view._buffer, view._lender = raw_copy(view)._buffer, None
        lender._borrowers.pop(view._id, None)


def before_writing(variable: Variable) -> None:
    """Detach the views that are still alive, so that they keep the values that the Variable has now."""
    for reference in variable._borrowers.copy().values():  # Other threads may make views meanwhile.
        if (view := reference()) is not None:
            detach(view)


def raw_copy(x: Tensor) -> Tensor:
    """Return a tensor with the same layout in a buffer of its own. No kernel runs, and no tape sees it."""
    buffer = x.device.allocate(x._storage.nbytes)
    x.device.copy(buffer, x._storage)
    return Tensor(x._spec, x.device, buffer)
