"""Tensors, ops, the tape and the device interface: everything that the rest of minidl is written in."""

# Tensor's operators call ops, and ops make tensors. That cycle resolves only when it is entered from this side.
import minidl.core.tensor  # noqa: F401
