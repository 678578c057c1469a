"""ONNX's operators, written in minidl's ops. Importing a family enters it in the table."""

from minidl.onnx.operators import attention, control, elementwise, images, recurrent, reducing, shaping  # noqa: F401
from minidl.onnx.operators.table import OPERATORS

__all__ = ["OPERATORS"]
