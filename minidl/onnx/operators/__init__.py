"""ONNX's operators, written in minidl's ops. Importing a family enters it in the table."""

from minidl.onnx.operators import (  # noqa: F401
    attention,
    control,
    elementwise,
    images,
    indexing,
    quantising,
    recurrent,
    reducing,
    shaping,
)
from minidl.onnx.operators.table import OPERATORS

__all__ = ["OPERATORS"]
