"""Layers: they own the parameters, and leave gradients to the ops and hardware to the devices.

A layer's settings can be read as attributes named after its arguments, except `bias`, which is the Variable or None.
Its Variables are attributes too, under PyTorch's names, such as `weight` and `running_mean`.
"""

from typing import TYPE_CHECKING

from minidl.layers import init
from minidl.layers.activations import GELU, HardSwish, LeakyReLU, PReLU, ReLU, ReLU6, Sigmoid, SiLU, Softmax, Tanh
from minidl.layers.attention import MultiheadAttention
from minidl.layers.basic import Dense, Dropout, Embedding, Sequential
from minidl.layers.convolution import (
    Convolution,
    Convolution1D,
    Convolution3D,
    CudnnConvolution,
    SeparableConvolution,
    TransposedConvolution,
)
from minidl.layers.layer import Layer
from minidl.layers.normalisation import LRN, BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from minidl.layers.pooling import AdaptiveAveragePooling, AveragePooling, GlobalAveragePooling, MaxPooling
from minidl.layers.recurrent import GRU, LSTM, RNN
from minidl.layers.shaping import (
    Add,
    Concatenate,
    Flatten,
    Identity,
    Padding,
    PixelShuffle,
    PixelUnshuffle,
    Reshape,
    Split,
    Upsampling,
)
from minidl.layers.transformer import MLP, RotaryPositions, SelfAttention, TransformerBlock
from minidl.support import torch_names as _torch_names

__all__ = [
    "GELU",
    "GRU",
    "LRN",
    "LSTM",
    "MLP",
    "RNN",
    "AdaptiveAveragePooling",
    "Add",
    "AveragePooling",
    "BatchNorm",
    "Concatenate",
    "Convolution",
    "Convolution1D",
    "Convolution3D",
    "CudnnConvolution",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "GlobalAveragePooling",
    "GroupNorm",
    "HardSwish",
    "Identity",
    "InstanceNorm",
    "Layer",
    "LayerNorm",
    "LeakyReLU",
    "MaxPooling",
    "MultiheadAttention",
    "PReLU",
    "Padding",
    "PixelShuffle",
    "PixelUnshuffle",
    "RMSNorm",
    "ReLU",
    "ReLU6",
    "Reshape",
    "RotaryPositions",
    "SelfAttention",
    "SeparableConvolution",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Split",
    "Tanh",
    "TransformerBlock",
    "TransposedConvolution",
    "Upsampling",
    "init",
]

if not TYPE_CHECKING:  # A type checker that saw this would take the module to have every name.
    __getattr__ = _torch_names.module_getattr(__name__, _torch_names.LAYERS)
