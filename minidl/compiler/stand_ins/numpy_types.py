"""Operations on traced tensors with NumPy's result types, for those that a plain call would do on NumPy arrays."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.core.conversion import placed
from minidl.core.elementwise import convert
from minidl.core.settings import settings
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import FLOAT64, FLOATS, DType
from minidl.ops import numpy_dispatch
from minidl.support import tree


def _is_number(x: Any) -> bool:
    """Whether it is a Python number, which takes the type of the array beside it."""
    return x._number if isinstance(x, Tensor) else type(x) in (int, float)


def _example(x: Any) -> Any:
    """Return a value of the same type as an operand, from which NumPy can work out the type of a result."""
    if not isinstance(x, Tensor):
        return x if _is_number(x) else np.ones(1, np.asarray(x).dtype)
    return x.dtype.type(1).item() if x._number else np.ones(1, x.dtype)


def _as_type(x: Any, dtype: DType) -> Tensor:
    return (x if isinstance(x, Tensor) else placed(np.asarray(x), None, None)).astype(dtype)


def call_ufunc(ufunc: np.ufunc, operands: tuple[Any, ...]) -> Tensor:
    """Return a ufunc's result, computed in the types that NumPy would choose."""
    examples = [np.bool_(x) if type(x) is bool else x for x in map(_example, operands)]
    with np.errstate(all="ignore"):
        ufunc(*examples)  # This raises NumPy's own error for a number that the array's type cannot hold.
    *dtypes, result = ufunc.resolve_dtypes((*(getattr(x, "dtype", type(x)) for x in examples), None))
    typed = zip(operands, dtypes, strict=True)
    converted = [x if type(x) in (int, float) else _as_type(x, dtype) for x, dtype in typed]
    with settings(precision="fp32"):
        y: Tensor = numpy_dispatch.call(ufunc, "__call__", converted, {})
    return y.astype(result)


def call_function(function: Any, op: Callable[..., Any], inputs: Any, options: Any) -> Any:
    """Return an op's results in the types that a function of NumPy's gives, which it shows on zeros."""

    def zeros(x: Any) -> Any:
        return x._spec.zeros() if isinstance(x, Tensor) else x

    example_inputs, example_options = tree.map_leaves(zeros, (inputs, options))
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        dtypes = [np.asarray(y).dtype for y in tree.leaves_of(function(*example_inputs, **example_options))]
    if FLOAT64 in dtypes and all(x.dtype not in FLOATS for x in tree.leaves_of(inputs[0]) if isinstance(x, Tensor)):
        # minidl would compute floats from integers in float32.
        inputs = tree.map_leaves(lambda x: x.astype(FLOAT64) if isinstance(x, Tensor) else x, inputs[0]), *inputs[1:]
    with settings(precision="fp32"):
        results, each = op(*inputs, **options), iter(dtypes)
    return tree.map_leaves(lambda y: y.astype(next(each)), results)


def reduce(method: Callable[..., Tensor], x: Tensor, *args: Any, **options: Any) -> Tensor:
    """Return the result of a tensor's method `sum` or `mean`, in the type that NumPy's would have."""
    dtype = getattr(np.ones(1, x.dtype), method.__name__)(dtype=options.get("dtype")).dtype
    wide = convert(x, dtype) if dtype in FLOATS and x.dtype not in FLOATS else x
    return method(wide, *args, **options).astype(dtype)
