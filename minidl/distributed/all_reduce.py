"""The op that sums tensors over the ranks."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from minidl.core.device import Device
from minidl.core.dispatch import apply, common_device, untaped, untraced
from minidl.core.op import Op
from minidl.core.tensor import Tensor, Variable
from minidl.ir.dtypes import INT32
from minidl.ir.layout import Order, channels_last
from minidl.ir.spec import Spec
from minidl.support.errors import DeviceError


@dataclass(frozen=True)
class AllReduce(Op):
    """From a token and tensors of one dtype, to the next token and their sums. They travel as one bucket.

    Every rank must run the same ones in the same order, though its graph may differ, as with an empty batch. Passing
    the token through a Variable keeps the compiler from dropping, merging or reordering any.
    """

    family = "reduce"
    collective = True

    def operand_order(self, position: int, *inputs: Spec) -> Order:
        """The ranks must agree on it, so only the shape decides. Most parameters of three axes or more are filters."""
        return channels_last(len(inputs[position].shape))

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return inputs


@functools.cache
def connected(device: Device) -> Variable:
    """Give a device its solver, and return its token. Every rank must come here at the same point."""
    from minidl.distributed import solvers  # Only a job needs it, and it is slow to import.

    solvers.install(AllReduce, device)
    with untraced():
        token = Variable(np.zeros((), INT32), trainable=False, device=device)
        apply(AllReduce(), token, token)  # NCCL connects on first use, which must not be inside a capture.
    return token


def all_reduce(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The sums over the ranks of some tensors, which have one dtype and at least one element."""
    device = common_device(tensors)
    if device is None:
        raise DeviceError("only tensors on a device can be summed over ranks. Make them with md.tensor.")
    token = connected(device)
    following, *sums = apply(AllReduce(), token, *tensors)
    with untaped():
        token.assign(following)
    return sums
