"""A model as text: its tree of layers with their settings, and a table of output shapes and parameter counts."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from minidl.core.tensor import Tensor, Variable
from minidl.ir.graph import Value
from minidl.layers import calling, state
from minidl.layers.base import LayerBase, Outline
from minidl.layers.dry_run import dry_run
from minidl.support import tree
from minidl.support.context import holding
from minidl.support.text import table


def _count(variables: Iterable[Variable]) -> int:
    return sum(variable.size for variable in set(variables) if variable._is_parameter)


def _settings(layer: LayerBase) -> list[str]:
    """The constructor's arguments that are kept under their names, private or not, unless at their defaults."""
    found = []
    for name, parameter in inspect.signature(type(layer).__init__).parameters.items():
        value = next((vars(layer)[key] for key in (f"_has_{name}", name, f"_{name}") if key in vars(layer)), None)
        leaves = tree.leaves_of(value)
        plain = leaves and all(isinstance(leaf, bool | int | float | str | None) for leaf in leaves)
        if plain and repr(value) != repr(parameter.default) and not _all_are(leaves, parameter.default):
            found.append(f"{name}={value!r}")
    return found


def _all_are(leaves: list[Any], default: Any) -> bool:
    """A stride of (1, 1) is at its default of 1. None stands for a setting that was not given."""
    return set(leaves) == {None} or (isinstance(default, int | float) and set(leaves) == {default})


def as_text(root: LayerBase) -> str:
    """Return a line for each layer, with its settings, its Variables and its number of parameters."""
    lines = []
    for _, layer in root._named_layers():
        state.build_if_sized(layer, root)
    for _, depth, name, layer in _walk(root):
        own = [f"{name} {variable.shape}" for name, variable in layer._members(Variable)]
        count = _count(variable for _, variable in layer._named_variables())
        notes = [", ".join(own), f"{count:,} parameters" if count else "", "" if layer._built else "not built yet"]
        label = f"{'  ' * depth}{name}: " if depth else ""
        head = f"{label}{type(layer).__name__}({', '.join(_settings(layer))})"
        lines.append(f"{head}  {'; '.join(filter(None, notes))}".rstrip())
    return "\n".join(lines)


def _walk(root: LayerBase) -> Iterable[tuple[str, int, str, LayerBase]]:
    """Each layer with its path, its depth and its name within its parent."""
    above: list[str] = []
    for path, layer in root._named_layers("model"):
        while above and not path.startswith(f"{above[-1]}."):
            above.pop()
        yield path, len(above), path.removeprefix(f"{above[-1]}." if above else ""), layer
        above.append(path)


def _shape_text(tensors: Any) -> str:
    leaves = tree.leaves_of(tensors)
    return " ".join(
        str(y.spec.shape if isinstance(y, Value) else y.shape) for y in leaves if isinstance(y, Tensor | Value)
    )


def summary_table(root: LayerBase, call: Outline) -> str:
    """Return a row for each layer, with the shapes of its outputs in a call and its number of parameters."""
    dry_run(root, call)  # This may make children, which the next run is to observe too.
    seen: dict[int, list[Any]] = defaultdict(list)
    with holding(calling.observers, tuple({id(x): (x, seen[id(x)]) for _, x in root._named_layers()}.values())):
        dry_run(root, call)
    rows = [("layer", "type", "output shape", "parameters"), ("input", "", _shape_text(call), "")]
    for _, depth, name, layer in _walk(root):
        shapes = "; ".join(dict.fromkeys(map(_shape_text, seen[id(layer)]))) or "not called"
        count = _count(variable for _, variable in layer._named_variables())
        rows.append(("  " * depth + name, type(layer).__name__, shapes, f"{count:,}"))
    width = max(len(row[-1]) for row in rows)
    lines = table([(*row[:-1], row[-1].rjust(width)) for row in rows])
    variables = {variable for _, variable in root._named_variables()}
    total, trainable = _count(variables), _count(variable for variable in variables if variable.trainable)
    others = sum(variable.size for variable in variables) - total
    return f"{lines}\n{total:,} parameters, of which {trainable:,} trainable; {others:,} other values."
