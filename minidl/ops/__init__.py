"""Functions on tensors. Each takes NumPy arrays too, runs on every device, and has a gradient where one exists.

Those that NumPy has take NumPy's names and arguments, and NumPy's own run as these when given a tensor. Images are
(batch, channels, height, width). Signals have one axis after the channels, and volumes three.
"""

# ruff: noqa: I001 - With a line for each name, this list would be five times as long.
# fmt: off
from typing import TYPE_CHECKING

from minidl.core.reductions import argmax, argmin, max, mean, min, sum, var
from minidl.core.shapes import broadcast_to, concatenate, reshape, transpose
from minidl.core.tensor import Tensor as _Tensor
from minidl.core.tensor import implement as _implement
from minidl.ops.activations import erf, gelu, hard_swish, leaky_relu, prelu, relu6, softplus
from minidl.ops.attention import scaled_dot_product_attention
from minidl.ops.batch_norm import batch_norm
from minidl.ops.conv_functions import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from minidl.ops.creation import (
    arange, asarray, astype, eye, full, full_like, linspace, meshgrid, one_hot, ones, ones_like, zeros, zeros_like,
)
from minidl.ops.ctc import ctc_loss
from minidl.ops.cumulative import cummax, cummin, cumprod, cumsum, cumulative_prod, cumulative_sum
from minidl.ops.custom import with_gradient
from minidl.ops.dense import linear
from minidl.ops.dropout import dropout
from minidl.ops.einsum import einsum
from minidl.ops.indexing import embedding, take, take_along_axis
from minidl.ops.linalg import cross, diag, diagonal, dot, outer, tensordot, trace, tril, triu, vecdot
from minidl.ops.losses import (
    accuracy, binary_cross_entropy_with_logits, cross_entropy, huber_loss, kl_div, l1_loss, mse_loss, nll_loss,
    smooth_l1_loss,
)
from minidl.ops.manipulation import (
    broadcast_arrays, diff, expand_dims, flatten, flip, matrix_transpose, moveaxis, ravel, repeat, roll, split, squeeze,
    stack, swapaxes, tile, unstack,
)
from minidl.ops.methods import METHODS as _METHODS
from minidl.ops.normalisation import group_norm, layer_norm, local_response_norm, rms_norm
from minidl.ops.numpy_dispatch import enter as _enter
from minidl.ops.padding import pad
from minidl.ops.pointwise import (
    abs, add, arctan2, bitwise_and, bitwise_or, bitwise_xor, ceil, clip, copysign, cos, divide, equal, exp, expm1,
    floor, floor_divide, greater, greater_equal, invert, isfinite, isinf, isnan, left_shift, less, less_equal, log,
    log10, log1p, log2, logaddexp, logical_and, logical_not, logical_or, logical_xor, maximum, minimum, multiply,
    nan_to_num, negative, nextafter, not_equal, positive, power, reciprocal, relu, remainder, right_shift, round, rsqrt,
    sigmoid, sign, signbit, silu, sin, sqrt, square, stop_gradient, subtract, tanh, trunc, where,
)
from minidl.ops.pooling import average_pool1d, average_pool2d, average_pool3d, max_pool1d, max_pool2d, max_pool3d
from minidl.ops.products import matmul
from minidl.ops.random import random_categorical, random_integers, random_normal, random_permutation, random_uniform
from minidl.ops.resampling import adaptive_average_pool, upsample
from minidl.ops.searching import (
    isin, nonzero, searchsorted, unique, unique_all, unique_counts, unique_inverse, unique_values,
)
from minidl.ops.softmax import log_softmax, softmax
from minidl.ops.sorting import argsort, sort, top_k
from minidl.ops.statistics import all, any, count_nonzero, logsumexp, norm, prod, std, vector_norm
from minidl.ops.trigonometry import arccos, arccosh, arcsin, arcsinh, arctan, arctanh, cosh, hypot, sinh, tan
from minidl.ops.warping import affine_grid, grid_sample, pixel_shuffle, pixel_unshuffle
from minidl.support import torch_names as _torch_names

# The other names that the array API standard and NumPy have. A tensor never changes, so an empty one holds zeros.
acos, acosh, asin, asinh, atan, atan2, atanh = arccos, arccosh, arcsin, arcsinh, arctan, arctan2, arctanh
bitwise_invert, bitwise_left_shift, bitwise_right_shift = invert, left_shift, right_shift
concat, permute_dims, pow, empty, empty_like = concatenate, transpose, power, zeros, zeros_like

__all__ = [
    "abs", "accuracy", "acos", "acosh", "adaptive_average_pool", "add", "affine_grid", "all", "any", "arange", "arccos",
    "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "argmax", "argmin", "argsort", "asarray", "asin",
    "asinh", "astype", "atan", "atan2", "atanh", "average_pool1d", "average_pool2d", "average_pool3d", "batch_norm",
    "binary_cross_entropy_with_logits", "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_or",
    "bitwise_right_shift", "bitwise_xor", "broadcast_arrays", "broadcast_to", "ceil", "clip", "concat", "concatenate",
    "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "copysign", "cos", "cosh",
    "count_nonzero", "cross", "cross_entropy", "ctc_loss", "cummax", "cummin", "cumprod", "cumsum", "cumulative_prod",
    "cumulative_sum", "diag", "diagonal", "diff", "divide", "dot", "dropout", "einsum", "embedding", "empty",
    "empty_like", "equal", "erf", "exp", "expand_dims", "expm1", "eye", "flatten", "flip", "floor", "floor_divide",
    "full", "full_like", "gelu", "greater", "greater_equal", "grid_sample", "group_norm", "hard_swish", "huber_loss",
    "hypot", "invert", "isfinite", "isin", "isinf", "isnan", "kl_div", "l1_loss", "layer_norm", "leaky_relu",
    "left_shift", "less", "less_equal", "linear", "linspace", "local_response_norm", "log", "log1p", "log2", "log10",
    "log_softmax", "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor", "logsumexp", "matmul",
    "matrix_transpose", "max", "max_pool1d", "max_pool2d", "max_pool3d", "maximum", "mean", "meshgrid", "min",
    "minimum", "moveaxis", "mse_loss", "multiply", "nan_to_num", "negative", "nextafter", "nll_loss", "nonzero", "norm",
    "not_equal", "one_hot", "ones", "ones_like", "outer", "pad", "permute_dims", "pixel_shuffle", "pixel_unshuffle",
    "positive", "pow", "power", "prelu", "prod", "random_categorical", "random_integers", "random_normal",
    "random_permutation", "random_uniform", "ravel", "reciprocal", "relu", "relu6", "remainder", "repeat", "reshape",
    "right_shift", "rms_norm", "roll", "round", "rsqrt", "scaled_dot_product_attention", "searchsorted", "sigmoid",
    "sign", "signbit", "silu", "sin", "sinh", "smooth_l1_loss", "softmax", "softplus", "sort", "split", "sqrt",
    "square", "squeeze", "stack", "std", "stop_gradient", "subtract", "sum", "swapaxes", "take", "take_along_axis",
    "tan", "tanh", "tensordot", "tile", "top_k", "trace", "transpose", "tril", "triu", "trunc", "unique", "unique_all",
    "unique_counts", "unique_inverse", "unique_values", "unstack", "upsample", "var", "vecdot", "vector_norm", "where",
    "with_gradient", "zeros", "zeros_like",
]
# fmt: on

_implement(_METHODS)
_enter({name: globals()[name] for name in __all__})
_torch_names.refuse_on(_Tensor, "a tensor", {name: f"Write ops.{name}(x)" for name in __all__} | _torch_names.TENSOR)

if not TYPE_CHECKING:  # which would take the module to have every name
    __getattr__ = _torch_names.module_getattr(__name__, _torch_names.OPS)
