"""ONNX's own test cases. `python -m tests.onnx.conformance [device]` runs them all, the nine networks too."""

import fnmatch
import re
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from minidl.onnx import backend
from minidl.onnx.operators import OPERATORS
from minidl.onnx.reading import UnsupportedError, all_nodes
from tests.onnx.support import in_runtime

PAGE = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text(encoding="utf-8")
NETWORKS = {path.stem: path for path in sorted(Path(onnx.__file__).parent.glob("backend/test/data/light/*.onnx"))}


def node_cases():
    """Those made of nothing but the operators that minidl claims."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the overflows that the cases are about
        cases = load_model_tests(kind="node")
    return [case for case in cases if all(node.op_type in OPERATORS for node in all_nodes(case.model.graph.node))]


def exclusions():
    """The rows of the manual's table, as (patterns, count, outcome)."""
    rows = re.findall(r"^\| (`.*`) \| (\d+) \| (refused|differs) \| \S.* \|$", PAGE, re.MULTILINE)
    return [(re.findall("`(.*?)`", patterns), int(count), outcome) for patterns, count, outcome in rows]


def excluded_by(case, rows):
    name = case.name.removeprefix("test_")
    return next((row for row in rows if any(fnmatch.fnmatchcase(name, pattern) for pattern in row[0])), None)


def outcome_of(case, device):
    def arrays(values):
        return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]

    try:
        prepared = backend.prepare(case.model, device)
        for inputs, outputs in case.data_sets:
            Runner.assert_similar_outputs(arrays(outputs), prepared.run(arrays(inputs)), case.rtol, case.atol)
    except UnsupportedError:
        return "refused"
    except AssertionError:
        return "differs"
    return "passes"


def surprises(cases, device):
    """The cases whose outcome is not the one that the manual gives."""
    rows = exclusions()
    expected = {case.name: (excluded_by(case, rows) or ["passes"])[-1] for case in cases}
    return {case.name: found for case in cases if (found := outcome_of(case, device)) != expected[case.name]}


def check_network(path, device):
    """Against its stored output. Its weights are all alike, so also against ONNX Runtime with drawn ones."""
    model, generator = onnx.load(path), np.random.default_rng(0)
    graph, stored = model.graph, {tensor.name: tensor for tensor in model.graph.initializer}
    (x,) = [Runner.generate_dummy_data(each) for each in graph.input if each.name not in stored]
    expected = onnx.numpy_helper.to_array(onnx.load_tensor(path.with_name(f"{path.stem}_output_0.pb")))
    Runner.assert_similar_outputs([expected], backend.run_model(model, [x], device), rtol=1e-3, atol=1e-7)

    model.ir_version, nodes = 8, list(graph.node)
    for node in nodes:
        if node.op_type == "ConstantOfShape":
            shape = onnx.numpy_helper.to_array(stored[node.input[0]])
            values = generator.random(shape, np.float32) - 0.5
            values = values * np.float32(np.sqrt(12 / shape[1:].prod())) if len(shape) > 1 else values + 0.75
            graph.initializer.append(onnx.numpy_helper.from_array(values, node.output[0]))
            graph.node.remove(node)
    if nodes[-1].op_type == "Softmax":  # which would hide all but the largest logits
        nodes[-1].op_type = "Identity"
        nodes[-1].ClearField("attribute")
    x = generator.standard_normal(x.shape, np.float32)
    (expected,), (got,) = in_runtime(model.SerializeToString(), x), backend.run_model(model, [x], device)
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-3 * expected.std(), equal_nan=False)


if __name__ == "__main__":
    device = sys.argv[1] if sys.argv[1:] else "cpu"
    found = surprises(cases := node_cases(), device)
    print(f"{len(cases) - len(found)} of {len(cases)} node cases are as docs/onnx.md says", found or "", flush=True)
    for name, path in NETWORKS.items():
        check_network(path, device)
        print(f"{name} agrees", flush=True)
    sys.exit(bool(found))
