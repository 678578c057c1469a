"""Loops and branches, which a compiled function keeps whole."""

from minidl.ops.control.frontend import cond, scan

__all__ = ["cond", "scan"]
