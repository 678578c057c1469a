"""Fusion: elementwise ops, with the reductions, pooling and indexing around them, become few kernels.

An elementwise value is not stored unless it must be, or unless that moves fewer bytes than computing it again wherever
it is used (`storage`). What is stored, and every reduction, is the root of a kernel. Roots of one shape that become
ready together and share an operand go into the same kernel (`kernels`). No rule here knows of any layer.
"""

from minidl.compiler.passes.fusion.kernels import fuse

__all__ = ["fuse"]
