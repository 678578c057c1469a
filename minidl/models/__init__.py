"""Ready-made networks, written with ordinary layers."""

from minidl.models.small import small_cnn

__all__ = ["small_cnn"]
