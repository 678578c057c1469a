"""Functions on tensors. Each takes NumPy arrays too, runs on every device, and has a gradient where one exists.

Those that NumPy has take NumPy's names and arguments. Images are (batch, channels, height, width).
"""

from minidl.core.matmul import matmul
from minidl.core.reductions import argmax, max, mean, min, sum, var
from minidl.core.shapes import broadcast_to, concatenate, reshape, transpose
from minidl.ops.convolution import conv2d
from minidl.ops.dense import linear
from minidl.ops.losses import cross_entropy, log_softmax, softmax
from minidl.ops.normalisation import batch_norm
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
from minidl.ops.pooling import average_pool2d, max_pool2d
from minidl.ops.random import dropout, random_normal, random_uniform

__all__ = [
    "abs",
    "add",
    "argmax",
    "average_pool2d",
    "batch_norm",
    "broadcast_to",
    "clip",
    "concatenate",
    "conv2d",
    "cos",
    "cross_entropy",
    "divide",
    "dropout",
    "exp",
    "floor",
    "linear",
    "log",
    "log_softmax",
    "matmul",
    "max",
    "max_pool2d",
    "maximum",
    "mean",
    "min",
    "minimum",
    "multiply",
    "negative",
    "power",
    "random_normal",
    "random_uniform",
    "relu",
    "reshape",
    "sigmoid",
    "silu",
    "sin",
    "softmax",
    "sqrt",
    "square",
    "stop_gradient",
    "subtract",
    "sum",
    "tanh",
    "transpose",
    "var",
    "where",
]
