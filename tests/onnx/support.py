"""Making ONNX files, and running them in ONNX Runtime."""

import numpy as np
import onnx
import onnx.parser

import minidl as md
from minidl.support import tree
from tests.support.arrays import assert_close


def in_runtime(path, *inputs):
    import onnxruntime  # Importing it crashes under QEMU, where the tests that do not need it still run.

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return session.run(None, dict(zip((each.name for each in session.get_inputs()), inputs, strict=True)))


def assert_all_close(got, expected, tolerance=1e-4):
    for a, b in zip(tree.leaves_of(got), tree.leaves_of(expected), strict=True):
        assert_close(a, b, tolerance)


def op_types(path):
    return [node.op_type for node in onnx.load(path, load_external_data=False).graph.node]


def model_of(text, opset=18, **initializers):
    """From a graph in ONNX's text form, and then any functions."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}, "own": 1]> graph {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in initializers.items())
    return model


def saved(model, path):
    path.write_bytes(model.SerializeToString())
    return path


class Function(md.layers.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def as_if_trained(model):
    """Fresh norms and biases are ones and zeros, which would hide a mix-up among them."""
    generator = np.random.default_rng(0)
    for variable in model.variables():
        if variable.ndim == 1:
            variable.assign(variable.numpy() + generator.uniform(-0.2, 0.2, variable.shape))
    return model
