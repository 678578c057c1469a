"""Making a layer's Variables, and reading and loading their values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from minidl.core.assignment import relocate
from minidl.core.device import Device
from minidl.core.dispatch import untaped, untraced
from minidl.core.state import as_arrays, require_match
from minidl.core.tensor import Variable
from minidl.ir.dtypes import Array, DType
from minidl.layers.base import LayerBase
from minidl.layers.hidden import refuse_hidden
from minidl.support.errors import StateError
from minidl.support.interrupts import uninterrupted
from minidl.support.structure import joined


@contextmanager
def _undone_on_error(layer: LayerBase) -> Iterator[None]:
    before = dict(vars(layer))
    try:
        yield
    except BaseException:
        vars(layer).clear()
        vars(layer).update(before)
        raise


def make_variables(
    layer: LayerBase, shapes: Sequence[Any], device: Device | None = None, dtype: DType | None = None
) -> None:
    told = layer._device, layer._dtype
    layer._device, layer._dtype = layer._device or device, layer._dtype or dtype
    with untraced():
        layer.build(*shapes)
    relocate([variable for _, variable in layer._members(Variable)], layer._device, told[1])
    (layer._device, layer._dtype), layer._built, layer._loaded = told, True, None
    if layer._frozen:
        layer.freeze()


def build(layer: LayerBase, shapes: Sequence[Any], device: Device | None, dtype: DType | None) -> None:
    """Run `layer.build`, and take over any values that were loaded before. The layer's own device and dtype win."""
    with _undone_on_error(layer), untraced():
        loaded = None if layer._loaded is None else collect(layer)
        make_variables(layer, shapes, device, dtype)
        if loaded is not None:
            layer.load_state_dict(loaded)


def saved_width(saved: Mapping[str, Array], axis: int, name: str = "weight") -> int:
    """A size of the saved weight. If that is missing or misshapen any will do, as the load is about to be refused."""
    shape = saved[name].shape if name in saved else ()
    return max(shape[axis], 1) if axis < len(shape) else 1


def require_built(root: LayerBase, or_loaded: bool = False) -> None:
    for prefix, layer in root._named_layers("model"):
        if not layer._built and not (or_loaded and layer._loaded is not None):
            raise StateError(
                f"{prefix} ({type(layer).__name__}) has no Variables yet, as it has not seen an input. "
                "Call model.setup(sample_shape), or run the model once."
            )
    refuse_hidden(root)


def collect(root: LayerBase) -> dict[str, Array]:
    return {name: x.numpy() if isinstance(x, Variable) else x for name, x in uncopied(root).items()}


def uncopied(root: LayerBase) -> dict[str, Variable | Array]:
    """What `collect` copies, with each Variable standing for its values."""
    require_built(root, or_loaded=True)
    values: dict[str, Variable | Array] = dict(root._named_variables())
    for prefix, layer in root._named_layers():
        values |= {joined(prefix, name): array.copy() for name, array in (layer._loaded or {}).items()}
    return values


def _as_expected(variables: Mapping[str, Variable], values: Mapping[str, Array]) -> dict[str, Array]:
    """The saved values, with a tied Variable's under each of its names, and without PyTorch's counts of batches."""
    saved = {variables[name]: value for name, value in values.items() if name in variables}
    norms = (name.removesuffix("running_mean") for name in variables if name.endswith("running_mean"))
    counts = {f"{prefix}num_batches_tracked" for prefix in norms} - variables.keys()
    tied = {name: saved[variable] for name, variable in variables.items() if variable in saved}
    return tied | {name: value for name, value in values.items() if name not in counts}


def _require_ties_agree(variables: Mapping[str, Variable], values: Mapping[str, Array]) -> None:
    firsts: dict[Variable, str] = {}
    for name, variable in variables.items():
        first = firsts.setdefault(variable, name)
        if first != name and not np.array_equal(values[first], values[name], equal_nan=True):
            raise StateError(f"{first} and {name} are one tied Variable, but their values differ. Untie them first.")


@contextmanager
def loading(root: LayerBase, values: Mapping[str, Any]) -> Iterator[None]:
    """Check the values on entry, and take them over when the block ends. An error in either changes nothing.

    An unbuilt layer is built from the saved shapes if it can tell its input's from them, as minidl's own can. Any
    other keeps its values, and checks them when its first input builds it.
    """
    unsaved = {joined(at, name): x for at, layer in root._named_layers() for name, x in layer._unless_saved().items()}
    unclaimed = unsaved | as_arrays(values)
    with ExitStack() as undo:
        owned = {name for name, _ in root._named_variables()}
        for prefix, layer in reversed(list(root._named_layers())):  # children first, so that each claims its own
            if layer._built:
                continue
            undo.enter_context(_undone_on_error(layer))
            start = f"{prefix}." if prefix else ""
            names = [name for name in unclaimed if name.startswith(start) and name not in owned]
            shapes = layer._shapes_for({name.removeprefix(start): unclaimed[name] for name in names})
            if shapes is None:
                layer._loaded = {name.removeprefix(start): unclaimed.pop(name).copy() for name in names}
            else:
                layer._loaded = {}  # so that no first values are drawn
                make_variables(layer, shapes)
                owned.update(names)
        variables = dict(root._named_variables())
        unclaimed = _as_expected(variables, unclaimed)
        require_match({name: variable._spec for name, variable in variables.items()}, unclaimed)
        _require_ties_agree(variables, unclaimed)
        yield
    with untaped(), uninterrupted():
        for name, variable in variables.items():
            variable.assign(unclaimed[name])
