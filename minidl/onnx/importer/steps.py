"""From a model's nodes to steps, each a rule with its arguments; or to the list of all that minidl lacks."""

import dataclasses
import graphlib
import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from minidl.onnx import reading
from minidl.onnx.narrow_types import narrow_values
from minidl.onnx.operators import OPERATORS
from minidl.onnx.operators.table import Operator
from minidl.support.errors import FileError

OLDEST_OPSET, NEWEST_OPSET = 7, 29
_STANDARD = ("", "ai.onnx")


class Subgraph(NamedTuple):
    """The body of a loop or a branch, by the names of its values."""

    inputs: list[str]
    captured: list[str]  # What it reads of the graphs around it.
    steps: list["Step"]
    outputs: list[str]


@dataclasses.dataclass
class Step:
    """A node as a call of its rule. Values are known by their names."""

    name: str
    op_type: str
    operands: list[str]  # The positional arguments, with "" for one that is left out.
    named: dict[str, str]  # The inputs that the rule takes by keyword.
    attributes: dict[str, Any]
    outputs: list[str]
    subgraphs: dict[str, Subgraph] = dataclasses.field(default_factory=dict)

    @property
    def operator(self) -> Operator:
        return OPERATORS[self.op_type]

    @property
    def inputs(self) -> list[str]:
        captured = (name for each in self.subgraphs.values() for name in each.captured)
        return [name for name in (*self.operands, *self.named.values(), *captured) if name]

    @property
    def values_read(self) -> list[str]:
        """The inputs of which it needs more than the shape and the type."""
        return self.inputs[: {"Shape": 0, "Size": 0, "CastLike": 1}.get(self.op_type)]


def with_inner_steps(steps: Sequence[Step]) -> list[Step]:
    """Return the steps, each after those of its subgraphs."""
    found = []
    for step in steps:
        found += [inner for each in step.subgraphs.values() for inner in with_inner_steps(each.steps)]
        found.append(step)
    return found


def _given_to(graph: onnx.GraphProto) -> set[str]:
    return {*(value.name for value in graph.input), *(tensor.name for tensor in graph.initializer)}


def _captured_by(graph: onnx.GraphProto) -> list[str]:
    nodes, read = needed(graph.node, (value.name for value in graph.output))
    return sorted(read - _given_to(graph) - {name for node in nodes for name in node.output})


def _read_by(node: onnx.NodeProto) -> list[str]:
    captured = (name for each in node.attribute if each.type == each.GRAPH for name in _captured_by(each.g))
    return [*filter(None, node.input), *captured]


def _value(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == attribute.STRINGS:
        return [each.decode() for each in value]
    return value.decode() if attribute.type == attribute.STRING else value


def _defaults(schema: onnx.defs.OpSchema) -> dict[str, Any]:
    return {name: _value(each.default_value) for name, each in schema.attributes.items() if each.default_value.name}


def needed(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> tuple[list[onnx.NodeProto], set[str]]:
    """Return the nodes that the outputs depend on, each after those that it reads, and the values that are read."""
    makers = {name: n for n, node in enumerate(nodes) for name in node.output}
    inputs = [_read_by(node) for node in nodes]
    sources = {n: [makers[name] for name in names if name in makers] for n, names in enumerate(inputs)}
    order = list(sources)
    if any(source >= n for n in sources for source in sources[n]):  # Converters to float16 put their Casts last.
        with suppress(graphlib.CycleError):  # `_steps` names a node that is then out of order.
            order = list(graphlib.TopologicalSorter(sources).static_order())
    read, kept = set(outputs), []
    for n in reversed(order):
        if not read.isdisjoint(nodes[n].output):
            read.update(inputs[n])
            kept.append(nodes[n])
    return kept[::-1], read


def _lacking_in(node: onnx.NodeProto, opset: int, read: set[str]) -> Iterator[str]:
    kind = node.op_type
    if node.domain not in _STANDARD or kind not in OPERATORS:
        yield kind if node.domain in _STANDARD else f"{node.domain}.{kind}"
        return
    operator, schema = OPERATORS[kind], onnx.defs.get_schema(kind, opset)
    known = onnx.defs.get_schema(kind, min(max(opset, OLDEST_OPSET), NEWEST_OPSET))
    if schema.since_version != known.since_version or (kind, schema.since_version) == ("Scan", 8):
        yield f"{kind} of opset {opset}"
        return
    defaults = _defaults(schema)
    for attribute in node.attribute:
        name, value = attribute.name, _value(attribute)
        supported = operator.takes(name) and operator.allows.get(name, lambda value: True)(value)
        if isinstance(value, onnx.TensorProto):
            yield from _lacking_types(value.data_type)
        elif isinstance(value, onnx.GraphProto) and supported:
            yield from _lacking_in_graph(value, opset, "sequence_type")
        elif not supported and (name not in defaults or value != defaults[name]):
            shown = onnx.TensorProto.DataType.Name(value) if name == "to" else value
            yield f"{kind} with {name}" + (f"={shown}" if isinstance(shown, int | float | str | list) else "")
    for position, output in enumerate(node.output):
        if output in read and operator.outputs is not None and position >= operator.outputs:
            yield f"{kind} with the output {schema.outputs[position].name}"


def _lacking_types(*numbers: int) -> Iterator[str]:
    return (f"tensors of {onnx.TensorProto.DataType.Name(n)}" for n in numbers if n not in reading.TYPES)


def _step(node: onnx.NodeProto, opset: int, folder: Path | None, read: set[str], narrow: dict[str, int]) -> Step:
    operator, schema = OPERATORS[node.op_type], onnx.defs.get_schema(node.op_type, opset)
    values = _defaults(schema) | {attribute.name: _value(attribute) for attribute in node.attribute}
    checked = onnx.NodeProto(op_type=node.op_type, input=node.input, output=node.output)
    for attribute in node.attribute:
        if attribute.type == attribute.TENSOR:  # It is checked as it is read, and may be external.
            (values[attribute.name],) = reading.read_tensors([attribute.t], folder)
        else:
            checked.attribute.append(attribute)
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
    graphs = {name: values.pop(name) for name in list(values) if isinstance(values[name], onnx.GraphProto)}
    if node.op_type != "Constant" and not schema.deprecated and not graphs:  # A subgraph's nodes are checked in turn.
        onnx.checker.check_node(checked, context)
    outputs = list(node.output)
    while operator.outputs is not None and outputs[-1] not in read:
        outputs.pop()
    values |= {"opset": opset, "count": len(outputs), "narrow_types": [narrow.get(name, 0) for name in node.input]}
    step = Step(node.name or outputs[-1], node.op_type, [], {}, {}, outputs)
    step.attributes = {name: value for name, value in values.items() if operator.takes(name)}
    step.subgraphs = {name: _subgraph(graph, opset, folder, narrow) for name, graph in graphs.items()}
    for position, name in enumerate(node.input):
        keyword = schema.inputs[min(position, len(schema.inputs) - 1)].name.lower()
        if not operator.takes(keyword):
            step.operands.append(name)
        elif name:
            step.named[keyword] = name
    inspect.signature(operator.rule).bind_partial(*step.operands)
    return step


def _lacking_in_graph(graph: onnx.GraphProto, opset: int, *other_kinds: str) -> Iterator[str]:
    """Yield what minidl lacks for a graph, whose inputs and outputs are tensors or of `other_kinds`."""
    nodes, read = needed(graph.node, (value.name for value in graph.output))
    for node in nodes:
        yield from _lacking_in(node, opset, read)
    yield from _lacking_types(*(tensor.data_type for tensor in graph.initializer if tensor.name in read))
    yield from ["sparse tensors"] if graph.sparse_initializer else []
    for value in (*graph.input, *graph.output):
        if (kind := value.type.WhichOneof("value")) not in ("tensor_type", None, *other_kinds):
            yield f"values of {kind}"
        elif value.type.tensor_type.elem_type:
            yield from _lacking_types(value.type.tensor_type.elem_type)


def _steps(
    graph: onnx.GraphProto, opset: int, folder: Path | None, narrow: dict[str, int], around: Iterable[str] = ()
) -> list[Step]:
    """Return the steps of a graph, which may also read the values `around` it."""
    nodes, read = needed(graph.node, (value.name for value in graph.output))
    made = {"", *around, *_given_to(graph)}
    for node in nodes:
        if not made.issuperset(_read_by(node)) or not made.isdisjoint(filter(None, node.output)):
            raise reading.damaged(f"its {node.op_type} node {node.name!r} is out of order, or lacks an input")
        made.update(node.output)
    if missing := read - made:
        raise reading.damaged(f"nothing computes its output {missing.pop()!r}")
    return [_step(node, opset, folder, read, narrow) for node in nodes]


def _subgraph(graph: onnx.GraphProto, opset: int, folder: Path | None, narrow: dict[str, int]) -> Subgraph:
    """Return a loop's or a branch's body, whose own initializers become constants."""
    captured, inputs = _captured_by(graph), [value.name for value in graph.input]
    stored = [tensor for tensor in graph.initializer if tensor.data_type in reading.TYPES and tensor.name not in inputs]
    arrays = zip(stored, reading.read_tensors(stored, folder), strict=True)
    constants = [Step(tensor.name, "Constant", [], {}, {"value": array}, [tensor.name]) for tensor, array in arrays]
    steps = [*constants, *_steps(graph, opset, folder, narrow, captured)]
    return Subgraph(inputs, captured, steps, [value.name for value in graph.output])


def steps_of(model: onnx.ModelProto, folder: Path | None) -> list[Step]:
    """Return a model's steps, or raise with the list of all that it needs and minidl lacks."""
    graph = model.graph
    opset = max((each.version for each in model.opset_import if each.domain in _STANDARD), default=0)
    if not graph.output or not model.opset_import:
        raise FileError("it is cut short, or is not an ONNX model: it lacks outputs or an opset. Copy it again.")
    if lacking := set(_lacking_in_graph(graph, opset)):
        raise reading.UnsupportedError(
            f"the model needs what minidl lacks: {'; '.join(sorted(each[:100] for each in lacking))}. Export it "
            f"without these, at an opset from {OLDEST_OPSET} to {NEWEST_OPSET}. docs/onnx.md lists what is supported."
        )
    nodes, read = needed(graph.node, (value.name for value in graph.output))
    attributes = [attribute for node in reading.all_nodes(nodes) for attribute in node.attribute]
    stored = [tensor for tensor in graph.initializer if tensor.name in read]
    stored += [tensor for each in attributes for tensor in each.g.initializer if tensor.data_type in reading.TYPES]
    reading.claimed_bytes(stored + [a.t for a in attributes if a.type == a.TENSOR and a.t.data_type in reading.TYPES])
    return _steps(graph, opset, folder, narrow_values(graph))
