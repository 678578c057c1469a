"""Optimisers and learning-rate schedules. They are written in ops, so a compiled step includes them."""

from minidl.optim.optimizer import Optimizer
from minidl.optim.rules import SGD, Adam, AdamW
from minidl.optim.schedules import OneCycle

__all__ = ["SGD", "Adam", "AdamW", "OneCycle", "Optimizer"]
