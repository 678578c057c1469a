"""Splitting a batch over the ranks, and averaging what they compute from their shares."""

import itertools
import zlib
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import numpy as np

from minidl.core.conversion import operands
from minidl.core.dispatch import untaped
from minidl.core.elementwise import compute
from minidl.core.loss_scale import any_not_finite
from minidl.core.shapes import full
from minidl.core.tensor import Tensor, Variable
from minidl.core.trace import tracing
from minidl.distributed import world
from minidl.distributed.all_reduce import all_reduce, connected
from minidl.ir import expr
from minidl.ir.dtypes import BFLOAT16, FLOAT32, FLOATS, Array, widened
from minidl.optim import Optimizer
from minidl.support.arguments import integer, one_of, real
from minidl.support.errors import ArgumentError, StateError, TraceError
from minidl.support.ranks import place

BUCKET_BYTES = 25 * 2**20
LAST_BUCKET_BYTES = 2**20  # The first layers' gradients come last, when no work is left to hide them behind.

Key = TypeVar("Key")


def rank() -> int:
    """This process's number in the job, from 0."""
    return place().rank


def size() -> int:
    """How many ranks the job has."""
    return place().size


def share(count: int) -> slice:
    """This rank's part of a batch of `count` samples. Parts differ by one sample at most, and may be empty."""
    each, left = divmod(integer("count", count, least=0), size())
    start = rank() * each + min(rank(), left)
    return slice(start, start + each + (rank() < left))


def _checked(dtype: str | None) -> str | None:
    return None if dtype is None else one_of("dtype", dtype, ["bfloat16"])


def _buckets(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    buckets, room = list[list[Tensor]](), 0
    for tensor in tensors:
        if not buckets or tensor._spec.nbytes > room or tensor.dtype != buckets[-1][0].dtype:
            room = BUCKET_BYTES if buckets else LAST_BUCKET_BYTES
            buckets.append([])
        buckets[-1].append(tensor)
        room -= tensor._spec.nbytes
    return buckets


def average(values: Mapping[Key, Any], samples: float | Tensor = 1, dtype: str | None = None) -> dict[Key, Tensor]:
    """Each value's mean over the ranks, in which this rank's counts as `samples`. They may be gradients or metrics.

    Every rank must call it at the same point, with values of the same shapes in the same order. The last are sent
    first, as backward finishes them first. `dtype="bfloat16"` rounds float32 values before they are sent.
    """
    if not isinstance(values, Mapping) or not values:
        raise ArgumentError(f"average takes a dict of one or more tensors, but got {values!r:.80}.")
    tensors = dict(zip(values, operands(*values.values()), strict=True))
    if any(x.dtype not in FLOATS for x in tensors.values()):
        raise ArgumentError("average takes tensors of floats. Try astype('float32').")
    if isinstance(samples, Tensor) and samples.shape:
        raise ArgumentError(f"samples is one number, but got shape {samples.shape}.")
    weight = samples if isinstance(samples, Tensor) else real("samples", samples)
    narrow = _checked(dtype) is not None
    sent = {key: x for key, x in tensors.items() if x.size}
    if not (place().launched and sent):
        return tensors
    with untaped():
        weight = compute(lambda one, n: one * n, full((), 1, FLOAT32, next(iter(sent.values()))._device), weight)
        (total,) = all_reduce([weight.astype(FLOAT32)])

        def weighted(x: Tensor) -> Tensor:
            """A mean over no samples may be anything."""
            travelling = BFLOAT16 if narrow and x.dtype == FLOAT32 else widened(x.dtype)
            return compute(lambda x, n, total: expr.where(n > 0, x * n / total, 0), x, weight, total, dtype=travelling)

        sums = [all_reduce(bucket) for bucket in reversed(_buckets(list(map(weighted, sent.values()))))]
        means = zip(sent, itertools.chain(*reversed(sums)), strict=True)
        return tensors | {key: mean.astype(sent[key].dtype) for key, mean in means}


def _settle_overflows(averaged: Mapping[Variable, Tensor]) -> None:
    """Keep the ranks' loss scales in step after fp16. Only the average shows all that one overflowed."""
    scaled = {x: x._loss_scale for x in averaged if x._loss_scale is not None}
    if scaled:
        with untaped():
            skipped = any_not_finite([averaged[x] for x in scaled])
            for scale in dict.fromkeys(scaled.values()):
                scale.settle_with_ranks(skipped)


class DataParallel(Optimizer):
    """Wraps an optimiser, so that each step takes the mean of every rank's gradients.

    Wrapping gives all ranks the weights that rank 0 has then. `dtype` is as for `average`. Attributes such as `lr`
    are the optimiser's own, and so is the saved state, which loads on any number of ranks.
    """

    optimizer: Optimizer
    _dtype: str | None

    def __init__(self, optimizer: Optimizer, dtype: str | None = None) -> None:
        if not isinstance(optimizer, Optimizer) or isinstance(optimizer, DataParallel):
            raise ArgumentError(f"DataParallel wraps an optimiser such as SGD, but got {type(optimizer).__name__}.")
        if tracing.get() is not None:
            raise TraceError("DataParallel cannot be made in a compiled function. Make it beforehand.")
        # These two are the wrapper's own, and `__setattr__` would pass them on to the optimiser.
        object.__setattr__(self, "optimizer", optimizer)
        object.__setattr__(self, "_dtype", _checked(dtype))
        if place().launched:
            variables = optimizer._variables
            layout = np.array(zlib.crc32(repr([(v.shape, v.dtype) for v in variables]).encode()))
            if (world.all_gather(layout) != layout).any():
                raise StateError("the ranks' optimisers have different Variables. Make the same model on every rank.")
            world.broadcast_variables(variables)
            connected(variables[0].device)

    def __getattr__(self, name: str) -> Any:
        if "optimizer" not in vars(self):  # The wrapper is being copied, and is still empty.
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.optimizer, name, value)

    def step(self, grads: Mapping[Any, Any] | None = None, samples: float | Tensor = 1) -> None:
        """`samples` is the size of this rank's share of the batch. It can be left out where all shares are equal."""
        if isinstance(grads, Mapping) and size() > 1:  # Nothing has made such a Variable the same on every rank.
            for late in (x for x in grads if isinstance(x, Variable) and x._missing_from and x.trainable):
                raise StateError(
                    f"a Variable of shape {late.shape} was made after DataParallel. "
                    "Run every part of the model once, or call its setup, before making the optimiser."
                )
        if isinstance(grads, Mapping) and (own := {v: grads[v] for v in self._variables if v in grads and v.trainable}):
            grads = average({v: operands(v, gradient)[1] for v, gradient in own.items()}, samples, self._dtype)
        self.optimizer.step(grads)
        if grads and size() > 1:
            _settle_overflows(grads)

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        """The wrapped optimiser's. Every rank must call it, and gets the new weights that rank 0 has."""
        self.optimizer.add_param_group(group)
        if place().launched:
            world.broadcast_variables(self.optimizer._groups[-1].variables)

    def state_of(self, variable: Variable) -> dict[str, Variable]:
        return self.optimizer.state_of(variable)

    def state_dict(self) -> dict[str, Array]:
        """The wrapped optimiser's."""
        return self.optimizer.state_dict()

    def _loading(self, values: Mapping[str, Any]) -> AbstractContextManager[None]:  # type: ignore[override]
        return self.optimizer._restoring(values)
