"""From an ONNX file to a Layer: each node becomes a step, which calls a rule of `onnx/operators`."""
