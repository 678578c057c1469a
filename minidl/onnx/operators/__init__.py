"""ONNX's operators, written in minidl's ops. Importing a family enters it in the table."""

from minidl.onnx.operators import (  # noqa: F401
    attention,
    boxes,
    control,
    elementwise,
    images,
    indexing,
    quantising,
    recurrent,
    reducing,
    sequences,
    shaping,
    signals,
)
from minidl.onnx.operators.table import OPERATORS

__all__ = ["OPERATORS"]
