"""Taking models out to ONNX and bringing them in. It needs the `onnx` extra."""

from minidl.support.errors import MissingExtraError

try:
    import onnx  # noqa: F401
except ImportError as error:
    raise MissingExtraError(f"ONNX files need minidl's `onnx` extra ({error}): pip install '.[onnx]'.") from None

from minidl.onnx import backend
from minidl.onnx.exporter.model import export
from minidl.onnx.importer.layer import load

__all__ = ["backend", "export", "load"]
