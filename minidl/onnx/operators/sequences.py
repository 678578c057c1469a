"""Lists of tensors, which exporters write for `split`, `unbind` and the lists of scripted loops.

Each rule asks for `training`, so that it never runs on the host, where every value is an array.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidl import ops
from minidl.core.tensor import Tensor
from minidl.onnx.operators.table import Operand, enter, operator, unrolled
from minidl.support.errors import ShapeError


@dataclass(frozen=True)
class TensorList:
    """What ONNX calls a sequence. An item that is known on the host may be an array."""

    items: tuple[Any, ...] = ()


enter(
    SequenceAt=lambda x, *, position, training: x.items[np.reshape(position, ()).item()],
    SequenceConstruct=lambda *items, training: TensorList(items),
    SequenceEmpty=lambda *, dtype=0, training: TensorList(),
    SequenceLength=lambda x, *, training: np.array(len(x.items), np.int64),
)


@operator("SequenceInsert")
def _insert(x: TensorList, item: Tensor, *, position: Any = None, training: bool) -> TensorList:
    at = len(x.items) if position is None else np.reshape(position, ()).item()
    return TensorList((*x.items[:at], item, *x.items[at:]))


@operator("SplitToSequence")
def _split(x: Operand, *, split: Any = None, axis: int, keepdims: int, training: bool) -> TensorList:
    size, library = x.shape[axis], np if isinstance(x, np.ndarray) else ops
    if isinstance(split, list) and sum(split) != size:
        raise ShapeError(f"axis {axis} of shape {x.shape} cannot be split into parts of sizes {split}.")
    cuts = list(itertools.accumulate(split[:-1])) if isinstance(split, list) else range(split or 1, size, split or 1)
    unrolled(len(cuts), "parts")
    parts = library.split(x, list(cuts), axis)
    return TensorList(tuple(parts if keepdims or split is not None else (library.squeeze(y, axis) for y in parts)))


@operator("ConcatFromSequence")
def _join(x: TensorList, *, axis: int, new_axis: int, training: bool) -> Operand:
    library = np if all(isinstance(item, np.ndarray) for item in x.items) else ops
    return (library.stack if new_axis else library.concatenate)(x.items, axis)
