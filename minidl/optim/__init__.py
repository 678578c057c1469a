"""Optimisers and learning-rate schedules. They are written in ops, so a compiled step includes them.

A schedule keeps its arguments as attributes that cannot be changed. `schedule(n)` is its rate after `n` steps.
"""

from typing import TYPE_CHECKING

from minidl.optim.accumulator import Accumulator
from minidl.optim.averaging import WeightAverage
from minidl.optim.gradients import clip_by_global_norm, global_norm
from minidl.optim.optimizer import Optimizer
from minidl.optim.rules import SGD, AdaGrad, Adam, AdamW, RMSProp
from minidl.optim.schedules import CosineDecay, ExponentialDecay, OneCycle, StepDecay, WarmUp
from minidl.support import torch_names as _torch_names

__all__ = [
    "SGD",
    "Accumulator",
    "AdaGrad",
    "Adam",
    "AdamW",
    "CosineDecay",
    "ExponentialDecay",
    "OneCycle",
    "Optimizer",
    "RMSProp",
    "StepDecay",
    "WarmUp",
    "WeightAverage",
    "clip_by_global_norm",
    "global_norm",
]

if not TYPE_CHECKING:  # A type checker would take the module to have every name.
    __getattr__ = _torch_names.module_getattr(__name__, _torch_names.OPTIM)
