"""Fused kernels in plain mode: for an op with a decomposition, and for those of minidl's functions that ask for them.

Either is traced once for each kind of arguments. The compiler's passes turn that into a few launches, which run
straight on each call's own buffers. `core` cannot import the compiler, so `compiler/plain.py` hands that work down.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

from minidl.core.device import Device, Routine
from minidl.core.plan import Plan
from minidl.core.tensor import Tensor
from minidl.core.trace import tracing
from minidl.ir.operation import Choice, Problem
from minidl.ir.scope import Scope
from minidl.ir.spec import Spec

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")

# From some inputs, and the old values of some buffers, to the new values of those.
Update = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]


class InPlace(NamedTuple):
    """An `Update` as launches. Its routine takes the inputs' buffers, those that it updates, and one of scratch."""

    routine: Routine
    scratch_bytes: int
    choices: tuple[Choice, ...]  # Of its launches.


class Fuser(NamedTuple):
    """What plain mode, loops and branches need of the compiler."""

    # An op's decomposition as fused kernels, or None if it is to run op by op or by a solver of its own.
    plan: Callable[[Problem, Device, Scope], Plan | None]
    call: Callable[[Callable[..., Any], tuple[Any, ...]], Any]  # A plain call of a function that is `fused`.
    # An update's launches, from the specs of its inputs and of what it updates, and whether sizes are fixed.
    in_place: Callable[[Update, Sequence[Spec], Sequence[Spec], Device, bool], InPlace]


fuser: Fuser


def implement(compiler: Fuser) -> None:
    """Give plain mode the compiler. Importing `minidl` does this once."""
    global fuser
    fuser = compiler


def fused(function: Callable[[*_Arguments], _Result]) -> Callable[[*_Arguments], _Result]:
    """A decorator that makes a function of tensors run as fused kernels in plain mode too.

    Nothing is guarded, so the function must depend on its arguments alone. They may be nested in tuples, lists and
    dicts. It may assign to the Variables among them, which are then written in place. A float other than 0 comes as a
    traced number, so that its value can change for nothing. Any other argument must be hashable, and is kept.
    """

    @functools.wraps(function)
    def call(*arguments: *_Arguments) -> _Result:
        result: _Result = fuser.call(function, arguments) if tracing.get() is None else function(*arguments)
        return result

    return call
