"""Making a layer's Variables, and reading and loading their values.

Each can lead to the other: values that are loaded build a layer, and a layer that is built takes values that waited.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from minidl.core.assignment import relocate
from minidl.core.device import Device
from minidl.core.dispatch import untaped, untraced
from minidl.core.state_checks import as_arrays, require_match
from minidl.core.tensor import Variable
from minidl.core.trace import unobserved
from minidl.ir.dtypes import Array, DType
from minidl.layers.base import LayerBase
from minidl.layers.dry_run import keep_as_built
from minidl.layers.unregistered import refuse_unregistered
from minidl.support.containers import joined
from minidl.support.errors import ShapeError, StateError
from minidl.support.forks import Lock
from minidl.support.interrupts import uninterrupted

setting_up = Lock()  # It is held while a layer is built, or placed by its first call.
being_built: set[int] = set()  # Such a layer counts as built a moment before it has its loaded values.


class Values(dict[str, Any]):
    """A layer's values by name. `unused` has the paths of the layers that had none, so that loading misses none."""

    def __init__(self, values: Any = (), unused: Iterable[str] = ()) -> None:
        super().__init__(values)
        self.unused = list(unused)


class _Part(dict[str, Array]):
    """Values that wait for `build` after a load that was not strict, and so need not match its Variables' names."""


class Mismatch(NamedTuple):
    """The names of the Variables that got no value, and of the values that no Variable took."""

    missing_keys: list[str]
    unexpected_keys: list[str]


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
    """Run a layer's `build`. Its Variables get `device` and `dtype`, unless the layer has been told its own."""
    told = layer._device, layer._dtype
    layer._device, layer._dtype = layer._device or device, layer._dtype or dtype
    given, earlier = vars(layer).copy(), _all_members(layer)
    with untraced():
        layer.build(*shapes)
    _restore_given(layer, given)
    if layer._listed_without:
        _mark_latecomers(layer)
    relocate([variable for _, variable in layer._members(Variable)], layer._device, told[1])
    if layer._device is not None:
        layer._moved(layer._device)  # This moves the tables and masks that `build` has made.
    (layer._device, layer._dtype), layer._built, layer._loaded = told, True, None
    _pass_modes_on(layer, [member for key, member in _all_members(layer).items() if key not in earlier])


def _all_members(layer: LayerBase) -> dict[int, Any]:
    """Return the layers and Variables of a tree by their identity, if its root has any mode to pass on."""
    if layer._training and not layer._frozen:
        return {}
    return {id(x): x for x in (*(each for _, each in layer._named_layers()), *layer._unnamed_variables())}


def _pass_modes_on(layer: LayerBase, made: Sequence[Any]) -> None:
    """Give what `build` has made the effects of an `eval()` or a `freeze()` that came before it."""
    for member in made:
        if isinstance(member, Variable):
            member.trainable &= not layer._frozen
            continue
        if layer._frozen:
            vars(member)["_frozen"] = True
        if not layer._training and "_training" not in vars(member):
            member.eval()


def _restore_given(layer: LayerBase, given: Mapping[str, Any]) -> None:
    """Put back what a layer was given before `build` made its own, such as a weight that is to be tied.

    A user's `build` may well replace a placeholder, so there only Variables count as given.
    """
    is_ours = type(layer).build.__module__.startswith("minidl.")
    for name, value in given.items():
        made = vars(layer).get(name)
        if made is value or not isinstance(made, Variable | LayerBase):
            continue
        if isinstance(made, Variable) and isinstance(value, Variable):
            if made.shape != value.shape:
                raise ShapeError(f"this layer needs a {name} of shape {made.shape}, but was given {value.shape}.")
        elif not is_ours:
            continue
        elif not (isinstance(value, LayerBase) or (value is None and name.endswith("bias"))):
            raise StateError(
                f"this layer was given a plain {type(value).__name__} as its {name}, which would be neither trained "
                f"nor saved. Write layer.{name} = md.Variable(values)."
            )
        setattr(layer, name, value)


def _mark_latecomers(layer: LayerBase) -> None:
    """Tell the Variables of a layer that `parameters()` has passed over which list they are missing from."""
    listed = layer._listed_without
    for variable in layer._unnamed_variables().keys() - listed:
        variable._missing_from = listed
    for _, below in layer._named_layers():
        below._listed_without = () if below._built or below is layer else listed


def build(layer: LayerBase, shapes: Sequence[Any], device: Device | None = None, dtype: DType | None = None) -> bool:
    """Run `layer.build`, unless another thread has done so meanwhile, and return whether this one did.

    Values that were loaded before are taken over. The layer's own device and dtype win.
    """
    with setting_up:
        if layer._built:
            return False
        being_built.add(id(layer))
        try:
            with _undone_on_error(layer), untraced():
                loaded = None if layer._loaded is None else collect(layer)
                if may_lack := isinstance(layer._loaded, _Part):
                    layer._loaded = None  # The Variables that get no value need their first ones.
                make_variables(layer, shapes, device, dtype)
                if loaded is not None:  # A subclass's own method need not take the option.
                    layer.load_state_dict(loaded, *([False] if may_lack else []))
            keep_as_built(layer)
        finally:
            being_built.discard(id(layer))
        return True


def build_if_sized(layer: LayerBase, model: LayerBase | None = None) -> None:
    """Build a layer that needs no input for that. It waits until now so that a later `md.seed` still decides."""
    with setting_up:
        if not layer._built and id(layer) not in being_built and (shapes := layer._given_shapes()) is not None:
            build(layer, shapes, None if model is None else model._placement()[0])


def note_unused(root: LayerBase) -> None:
    """Mark the layers that a model's call has left unbuilt."""
    with unobserved():
        for _, layer in root._named_layers():
            if not layer._built:
                vars(layer)["_unused"] = True


def saved_width(saved: Mapping[str, Array], axis: int, name: str = "weight") -> int:
    """A size of the saved weight. If that is missing or misshapen any will do, as the load is about to be refused."""
    shape = saved[name].shape if name in saved else ()
    return max(shape[axis], 1) if axis < len(shape) else 1


def require_built(root: LayerBase, or_loaded: bool = False) -> dict[str, LayerBase]:
    """Raise unless every layer has its Variables or is one that the model does not use. Return those by their paths."""
    unused = {}
    for path, layer in root._named_layers():
        if not layer._built:
            build_if_sized(layer, root)
        if layer._built or (or_loaded and layer._loaded is not None):
            continue
        if not (layer._unused and root._built and root._unnamed_variables()):
            raise StateError(
                f"{joined('model', path)} ({type(layer).__name__}) has no Variables yet, as it has not seen an input. "
                "Call model.setup(sample_shape), or run the model once."
            )
        unused[path] = layer
    refuse_unregistered(root)
    return unused


def collect(root: LayerBase) -> Values:
    """Return a copy of each Variable's values by name, and of the loaded values that are waiting for `build`."""
    values = uncopied(root)
    return Values({name: x.numpy() if isinstance(x, Variable) else x for name, x in values.items()}, values.unused)


def uncopied(root: LayerBase) -> Values:
    """What `collect` copies, with each Variable standing for its values."""
    unused = require_built(root, or_loaded=True)
    values = Values(root._named_variables(), unused)
    for prefix, layer in root._named_layers():
        values.update({joined(prefix, name): array.copy() for name, array in (layer._loaded or {}).items()})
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
def loading(root: LayerBase, values: Mapping[str, Any], strict: bool = True) -> Iterator[Mismatch]:
    """Check the values on entry, and take them over when the block ends. An error in either changes nothing.

    An unbuilt layer is built from the saved shapes if it can tell its input's from them, as minidl's own can. Any
    other keeps its values, and checks them when its first input builds it. One without values stays unbuilt, if it
    was unused or the load is not `strict`.
    """
    unsaved = {joined(at, name): x for at, layer in root._named_layers() for name, x in layer._unless_saved().items()}
    unclaimed = unsaved | as_arrays(values)
    unused, left_unbuilt = values.unused if isinstance(values, Values) else [], []
    with ExitStack() as undo:
        owned = {name for name, _ in root._named_variables()}
        optional, device = set() if strict else set(owned), root._placement()[0]
        for prefix, layer in reversed(list(root._named_layers())):  # Children claim their values first.
            if layer._built:
                continue
            undo.enter_context(_undone_on_error(layer))
            start = f"{prefix}." if prefix else ""
            names = [name for name in unclaimed if name.startswith(start) and name not in owned]
            saved = {name.removeprefix(start): unclaimed[name] for name in names}
            shapes = layer._given_shapes()
            if shapes is not None and not strict:
                make_variables(layer, shapes, device)
                optional.update(start + name for name, _ in layer._named_variables())
                owned.update(names)
            elif shapes is None and not names and (prefix in unused or layer._unused or not strict):
                layer._unused = layer._unused or prefix in unused
                left_unbuilt += [] if layer._unused else [f"{start}*"]
            elif shapes is None and (shapes := layer._shapes_for(saved)) is None:
                waiting = {name.removeprefix(start): unclaimed.pop(name).copy() for name in names}
                layer._loaded = waiting if strict else _Part(waiting)
            else:
                layer._loaded = {}  # No first values are drawn then.
                make_variables(layer, shapes, device)
                owned.update(names)
        variables = dict(root._named_variables())
        unclaimed = _as_expected(variables, unclaimed)
        missing = [name for name in variables if name in optional and name not in unclaimed]
        unexpected = [] if strict else [name for name in unclaimed if name not in variables]
        variables = {name: x for name, x in variables.items() if name in unclaimed or name not in optional}
        unclaimed = {name: x for name, x in unclaimed.items() if strict or name in variables}
        if not strict and (lacking := sorted(variables.keys() - unclaimed.keys())):
            raise StateError(
                f"{lacking[0]} has no value, and a layer that is not built takes all of its values or none. "
                "Call model.setup(sample_shape) first. Nothing was loaded."
            )
        require_match({name: variable._spec for name, variable in variables.items()}, unclaimed)
        _require_ties_agree(variables, unclaimed)
        yield Mismatch(missing + left_unbuilt[::-1], unexpected)
    with untaped(), uninterrupted():
        for name, variable in variables.items():
            variable.assign(unclaimed[name])
