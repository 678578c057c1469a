"""Ops as loop nests over scalar expressions: the form from which a device generates kernels."""
