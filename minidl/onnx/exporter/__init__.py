"""From a Layer to an ONNX file: its forward is traced, and each op is translated."""
