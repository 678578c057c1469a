"""Functions on tensors. Each takes NumPy arrays too, runs on every device, and has a gradient where one exists.

Those that NumPy has take NumPy's names and arguments. Images are (batch, channels, height, width). Signals have
one axis after the channels, and volumes three.
"""

from typing import TYPE_CHECKING

from minidl.core.reductions import argmax, max, mean, min, sum, var
from minidl.core.shapes import broadcast_to, concatenate, reshape, transpose
from minidl.core.tensor import Tensor as _Tensor
from minidl.core.tensor import implement as _implement
from minidl.ops.activations import erf, gelu, hard_swish, leaky_relu, prelu, relu6, softplus
from minidl.ops.arranging import pad, split, stack
from minidl.ops.attention import scaled_dot_product_attention
from minidl.ops.convolution import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from minidl.ops.custom import with_gradient
from minidl.ops.dense import linear
from minidl.ops.indexing import argsort, embedding, take, take_along_axis, top_k
from minidl.ops.losses import (
    accuracy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    l1_loss,
    mse_loss,
)
from minidl.ops.methods import METHODS as _METHODS
from minidl.ops.normalisation import batch_norm, group_norm, layer_norm, local_response_norm, rms_norm
from minidl.ops.pointwise import (
    abs,
    add,
    clip,
    cos,
    divide,
    exp,
    floor,
    log,
    maximum,
    minimum,
    multiply,
    negative,
    power,
    relu,
    sigmoid,
    silu,
    sin,
    sqrt,
    square,
    stop_gradient,
    subtract,
    tanh,
    where,
)
from minidl.ops.pooling import average_pool1d, average_pool2d, average_pool3d, max_pool1d, max_pool2d, max_pool3d
from minidl.ops.products import matmul
from minidl.ops.random import dropout, random_normal, random_uniform
from minidl.ops.resampling import adaptive_average_pool, upsample
from minidl.ops.softmax import log_softmax, softmax
from minidl.support import habits as _habits

_implement(_METHODS)

__all__ = [
    "abs",
    "accuracy",
    "adaptive_average_pool",
    "add",
    "argmax",
    "argsort",
    "average_pool1d",
    "average_pool2d",
    "average_pool3d",
    "batch_norm",
    "binary_cross_entropy_with_logits",
    "broadcast_to",
    "clip",
    "concatenate",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cos",
    "cross_entropy",
    "divide",
    "dropout",
    "embedding",
    "erf",
    "exp",
    "floor",
    "gelu",
    "group_norm",
    "hard_swish",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "local_response_norm",
    "log",
    "log_softmax",
    "matmul",
    "max",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "maximum",
    "mean",
    "min",
    "minimum",
    "mse_loss",
    "multiply",
    "negative",
    "pad",
    "power",
    "prelu",
    "random_normal",
    "random_uniform",
    "relu",
    "relu6",
    "reshape",
    "rms_norm",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "sin",
    "softmax",
    "softplus",
    "split",
    "sqrt",
    "square",
    "stack",
    "stop_gradient",
    "subtract",
    "sum",
    "take",
    "take_along_axis",
    "tanh",
    "top_k",
    "transpose",
    "upsample",
    "var",
    "where",
    "with_gradient",
]

_habits.refuse_on(_Tensor, "a tensor", {name: f"Write ops.{name}(x)" for name in __all__} | _habits.TENSOR)

if not TYPE_CHECKING:  # which would take the module to have every name
    __getattr__ = _habits.module_getattr(__name__, _habits.OPS)
