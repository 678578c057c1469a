"""Layers: they own the parameters, and leave gradients to the ops and hardware to the devices."""

from minidl.layers import init
from minidl.layers.basic import Dense, Dropout, Flatten, ReLU, Sequential
from minidl.layers.convolution import Convolution, CudnnConvolution
from minidl.layers.layer import Layer
from minidl.layers.normalisation import BatchNorm
from minidl.layers.pooling import AveragePooling, GlobalAveragePooling, MaxPooling

__all__ = [
    "AveragePooling",
    "BatchNorm",
    "Convolution",
    "CudnnConvolution",
    "Dense",
    "Dropout",
    "Flatten",
    "GlobalAveragePooling",
    "Layer",
    "MaxPooling",
    "ReLU",
    "Sequential",
    "init",
]
