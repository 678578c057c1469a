"""State that a checkpoint keeps by the names of the Variables it belongs to: an optimiser's, and fp16's loss scales.

A Variable's name is that of its array in the checkpoint, such as "model/0.weight". One that is saved outside any layer
has its path in the dict, such as "/scales.0". Any other has none, and goes by its position in its optimiser.
"""

from collections.abc import Mapping, Set
from typing import Annotated, Any

import msgspec
import numpy as np

from minidl.core.loss_scale import INITIAL_SCALE, LARGEST_SCALE, STEPS_TO_DOUBLE, LossScale, join_scale
from minidl.core.tensor import Variable
from minidl.ir.dtypes import Array
from minidl.layers import Layer
from minidl.optim import Optimizer
from minidl.support import containers
from minidl.support.errors import FileError, StateError

Items = Mapping[str, Layer | Optimizer]
Names = Mapping[Variable, str]
Groups = list[list[str | None]]  # These name an optimiser's parameters, group by group.


class SavedScale(msgspec.Struct):
    scale: Annotated[float, msgspec.Meta(gt=0, le=LARGEST_SCALE)]
    good_steps: Annotated[int, msgspec.Meta(ge=0, lt=STEPS_TO_DOUBLE)]
    variables: list[str]


class Owners(msgspec.Struct):
    """The part of a checkpoint's header that says whose state is whose."""

    parameters: dict[str, Groups]  # The keys name optimisers.
    loss_scales: list[SavedScale]


def names_in(items: Items) -> dict[Variable, str]:
    """Return the least of the names of each Variable of the layers, which does not depend on the items' order."""
    layers = ((item, layer) for item, layer in items.items() if isinstance(layer, Layer))
    named = {f"{item}/{name}": variable for item, layer in layers for name, variable in layer._named_variables()}
    return {named[name]: name for name in sorted(named, reverse=True)}


def loose_names_in(entries: Mapping[str, Any]) -> dict[Variable, str]:
    """Return the least of the names of each Variable that a checkpoint's entries hold outside layers."""
    named = dict(containers.search(Variable, entries.items()))
    return {named[name]: f"/{name}" for name in sorted(named, reverse=True)}


def _labels(items: Items, names: Names) -> dict[Variable, str]:
    """Return the names, and for an optimiser's other Variables their positions, such as "adam/3"."""
    optimizers = ((item, each) for item, each in items.items() if isinstance(each, Optimizer))
    return {x: f"{item}/{n}" for item, each in optimizers for n, x in enumerate(each._variables)} | dict(names)


def owners_in(items: Items, loose: Names) -> Owners:
    """Return the names of each optimiser's parameters, and of the Variables that share each loss scale."""
    names = names_in(items)
    parameters = {
        item: [[names.get(x, loose.get(x)) for x in group.variables] for group in optimizer._groups]
        for item, optimizer in items.items()
        if isinstance(optimizer, Optimizer)
    }
    sharing: dict[LossScale, list[str]] = {}
    for variable, label in sorted(_labels(items, names).items(), key=lambda pair: pair[1]):
        if variable._loss_scale is not None:
            sharing.setdefault(variable._loss_scale, []).append(label)
    scales = [SavedScale(each.scale.item(), each.good_steps.item(), labels) for each, labels in sharing.items()]
    return Owners(parameters, scales)


def owners_in_version_1(items: Items, scale: Array, good_steps: Array) -> Owners:
    """Return the owners in a checkpoint of version 1, which has no names, and one loss scale for all its items."""
    if not 0 < scale <= LARGEST_SCALE:
        raise FileError(f"the loss scale {scale} is damaged.")
    if (float(scale), int(good_steps)) == (INITIAL_SCALE, 0):  # It was never used.
        return Owners({}, [])
    labels = _labels(items, names_in(items)).values()
    by_item = ([label for label in labels if label.startswith(f"{item}/")] for item in items)
    return Owners({}, [SavedScale(float(scale), int(good_steps), own) for own in by_item])


def restore_loss_scales(items: Items, saved: list[SavedScale]) -> None:
    """Give the Variables their saved loss scales. One that exists is assigned to, so that compiled functions see it."""
    variables = {label: variable for variable, label in _labels(items, names_in(items)).items()}
    values = {x._loss_scale: (INITIAL_SCALE, 0) for x in variables.values() if x._loss_scale is not None}
    for each in saved:
        members = [variables[label] for label in each.variables if label in variables]
        shared = next((x._loss_scale for x in members if x._loss_scale is not None), None)
        for x in members:
            shared = join_scale(shared, x, x.device)
            values[shared] = each.scale, each.good_steps
    for loss_scale, (scale, good_steps) in values.items():
        loss_scale.scale.assign(scale)
        loss_scale.good_steps.assign(good_steps)


def in_own_order(optimizer: Optimizer, state: Mapping[str, Array], saved: Groups, names: Names) -> dict[str, Array]:
    """Return a saved state, renumbered for an optimiser that may list its parameters and groups in another order."""
    positions = _saved_positions(optimizer, [name for group in saved for name in group], names)
    now_at = {str(position): number for number, position in enumerate(positions.values())}
    renumbered = {}
    for name, value in state.items():
        slot, _, position = name.partition(".")
        if not (slot == "lr" and position):
            renumbered[f"{slot}.{now_at[position]}" if position in now_at else name] = value
    saved_group = [number for number, group in enumerate(saved) for _ in group]
    for number, group in enumerate(optimizer._groups):
        sources = {f"lr.{saved_group[positions[x]]}" for x in group.variables} or {f"lr.{min(number, len(saved) - 1)}"}
        rates = [state[source] for source in sources if source in state]
        if any(not np.array_equal(rate, rates[0]) for rate in rates):
            raise StateError(
                f"the parameters of group {number} were saved in groups with different rates. "
                "Group them as they were. Nothing was loaded."
            )
        renumbered |= {f"lr.{number}": rate for rate in rates[:1]}
    return renumbered


def with_room_for(unsaved: Set[Variable], optimizer: Optimizer, state: Mapping[str, Array]) -> dict[str, Array]:
    """Return a state of version 1 with empty slots for the parameters that it took for constants, as in ONNX models."""
    variables = optimizer._variables
    now_at = dict(enumerate(number for number, x in enumerate(variables) if x not in unsaved))
    renumbered = {}
    for name, value in state.items():
        slot, _, position = name.partition(".")
        is_slot = slot != "lr" and position.isdecimal() and int(position) in now_at
        renumbered[f"{slot}.{now_at[int(position)]}" if is_slot else name] = value
    added = {str(number) for number, x in enumerate(variables) if x in unsaved}
    for name, value in optimizer.state_dict().items() if added else ():
        slot, _, position = name.partition(".")
        if slot != "lr" and position in added:
            renumbered[name] = np.zeros_like(value)
    return renumbered


def _saved_positions(optimizer: Optimizer, saved: list[str | None], names: Names) -> dict[Variable, int]:
    """Return where each parameter was in the saved optimiser. Those not found by name fill the gaps in order."""
    variables, at = optimizer._variables, {name: position for position, name in enumerate(saved) if name is not None}
    if len(variables) != len(saved):
        raise StateError(f"the optimiser has {len(variables)} parameters, but had {len(saved)}. Nothing was loaded.")
    positions = {x: at.pop(names[x]) for x in variables if names.get(x) in at}
    gaps = sorted(set(range(len(saved))) - set(positions.values()))
    for x, position in zip([x for x in variables if x not in positions], gaps, strict=True):
        was = saved[position]
        if x in names and was is not None and names[x].startswith("/") == was.startswith("/"):
            raise StateError(f"the optimiser has {names[x]}, but was saved with {was} instead. Nothing was loaded.")
        positions[x] = position
    return {x: positions[x] for x in variables}
