"""Batch norm over the whole batch, of which each rank has a share."""

from dataclasses import dataclass

from minidl.core.elementwise import compute
from minidl.core.shapes import full
from minidl.core.tensor import Tensor
from minidl.distributed.all_reduce import all_reduce
from minidl.ir import expr
from minidl.ir.dtypes import FLOAT64
from minidl.ir.spec import Spec
from minidl.layers import BatchNorm, Layer
from minidl.ops.batch_norm import BatchNormTraining
from minidl.support.errors import ArgumentError
from minidl.support.ranks import place


def _count(x: Tensor) -> Tensor:
    return full((), x.size // x.shape[1], FLOAT64, x._device)


@dataclass(frozen=True)
class Synchronised(BatchNormTraining):
    """Its last output is the number of values behind each statistic, on all ranks together."""

    collective = True

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (*super().infer(*inputs), Spec((), FLOAT64))

    def statistics(self, x: Tensor) -> tuple[Tensor, ...]:
        """Sums of squares lose nothing that float32 holds, as long as they are kept in float64."""
        (mean, variance), own = super().statistics(x), _count(x)
        wide = mean.astype(FLOAT64)
        count, total, squares = all_reduce([own, own * wide, own * (variance + wide * wide)])
        spread = compute(lambda s, t, n: expr.call("maximum", s / n - (t / n) * (t / n), 0), squares, total, count)
        return (total / count).astype(mean.dtype), spread.astype(mean.dtype), count

    def over_batch(self, x: Tensor, *sums: Tensor) -> tuple[Tensor | int, ...]:
        """Each rank's loss is a mean over its own samples, so its gradients count by their number."""
        count, *totals = all_reduce([_count(x), *(each.astype(FLOAT64) * x.shape[0] for each in sums)])
        return tuple(each.astype(sums[0].dtype) for each in (count, *(t / max(x.shape[0], 1) for t in totals)))


def synchronise_batch_norm(model: Layer) -> Layer:
    """Make every BatchNorm now in a model train on the statistics of all ranks' samples together, and return it."""
    if not isinstance(model, Layer):
        raise ArgumentError(f"synchronise_batch_norm takes a layer, but got {type(model).__name__}.")
    for _, layer in model._named_layers():
        if isinstance(layer, BatchNorm) and place().launched:
            layer._op = Synchronised
    return model
