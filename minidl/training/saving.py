"""`md.save` and `md.load`: one layer's weights, or a checkpoint of all that a training run needs to go on."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from minidl.core import random, tensor_file
from minidl.core.state import require_match
from minidl.core.tensor import Tensor
from minidl.core.tensor_file import TensorFile
from minidl.core.trace import tracing
from minidl.ir.dtypes import FLOAT32, INT32, INT64, Array
from minidl.ir.spec import Spec
from minidl.layers import Layer
from minidl.layers.state import loading, uncopied
from minidl.optim import Optimizer
from minidl.support.errors import ArgumentError, FileError, MinidlError, StateError, TraceError
from minidl.support.interrupts import uninterrupted
from minidl.training import by_name
from minidl.training.by_name import Items as Items

CHECKPOINT_VERSION = 2

# A checkpoint's arrays are named "item/array". Those of the process take the one name that no item can have.
_PROCESS = ""
_PROCESS_SPECS = {"random": Spec((3,), INT64)}
_SCALE_IN_VERSION_1 = {"loss_scale": Spec((), FLOAT32), "good_steps": Spec((), INT32)}


def save(what: Layer | Items, path: str | os.PathLike[str]) -> None:
    """Write a safetensors file. If that fails halfway, any earlier file at `path` is untouched.

    A layer gives its `state_dict`. A dict of layers and optimisers, such as `{"model": model, "sgd": sgd}`, gives a
    checkpoint, which also holds the random state and fp16's loss scale.
    """
    file = _checked("md.save", what, path)
    tensor_file.write(file, TensorFile(_state_of(what), {}) if isinstance(what, Layer) else checkpoint(what))


def _state_of(item: Layer | Optimizer) -> Mapping[str, Tensor | Array]:
    """An item's `state_dict`. Unless a subclass has its own, the Variables are not copied, which spares memory."""
    if isinstance(item, Layer):
        return uncopied(item) if type(item).state_dict is Layer.state_dict else item.state_dict()
    return item._uncopied() if type(item).state_dict is Optimizer.state_dict else item.state_dict()


def checkpoint(items: Items) -> TensorFile:
    """A checkpoint's content. It holds the Variables themselves, so write it before they change."""
    states = {name: _state_of(item) for name, item in items.items()} | {_PROCESS: _process_state()}
    arrays = {f"{item}/{name}": array for item, state in states.items() for name, array in state.items()}
    _remember_names(items)
    owners = msgspec.to_builtins(by_name.owners_in(items))
    return TensorFile(arrays, {"version": CHECKPOINT_VERSION, "items": list(items), **owners})


def _remember_names(items: Items) -> None:
    """Let an optimiser that is loaded on its own find the names that its parameters have in the checkpoint."""
    for variable, name in by_name.names_in(items).items():
        variable._saved_as = name


def load(what: Layer | Items, path: str | os.PathLike[str]) -> None:
    """Load a file into a layer, or a checkpoint into a dict like the one saved. If anything is amiss, nothing changes.

    Values go to wherever the Variables are now. A dict may name only some of a checkpoint's items; the random state
    is restored when it names them all. An optimiser's state goes to its parameters by their names in the layers.
    """
    file = _checked("md.load", what, path)
    restore(what, tensor_file.read(file), file)


def restore(what: Layer | Items, content: TensorFile, file: Path) -> None:
    arrays, header = content
    saved = header.get("items")
    if saved is not None and not (saved and isinstance(saved, list) and all(map(_is_item_name, saved))):
        raise FileError(f"{file} is damaged: its metadata should list the items' names, but has {saved!r:.80}.")
    if isinstance(what, Layer):
        if saved is not None:
            raise FileError(
                f"{file} is a checkpoint of {saved}, not one layer's weights. "
                f"Name what to load, as in md.load({{{saved[0]!r}: ...}}, path)."
            )
        with _blaming(str(file)):
            what.load_state_dict(arrays)
    elif saved is None:
        raise FileError(f"{file} holds one layer's weights, not a checkpoint. Use md.load(layer, path).")
    else:
        _load_checkpoint(what, saved, content, file)


def _load_checkpoint(items: Items, saved: list[str], content: TensorFile, file: Path) -> None:
    if missing := [name for name in items if name not in saved]:
        raise StateError(
            f"{file} holds {saved}, but not {missing}. Use the names it was saved with. Nothing was loaded."
        )

    arrays, header = content

    def part(item: str) -> dict[str, Array]:
        return {name.partition("/")[2]: array for name, array in arrays.items() if name.startswith(f"{item}/")}

    process, whole = part(_PROCESS), items.keys() == set(saved)
    # Every item is checked on the way in, and none is written until the way out.
    with uninterrupted(), ExitStack() as checked:
        for name, item in items.items():
            if isinstance(item, Layer):  # Layers come first, as loading builds them and so names their Variables.
                with _blaming(f"{file}, item {name!r}"):
                    checked.enter_context(loading(item, part(name)))
        with _blaming(str(file)):
            owners = _owners(items, header, process)
            if whole:
                checked.enter_context(_loading_random_state(process["random"]))
        for name, item in items.items():
            if isinstance(item, Optimizer):
                with _blaming(f"{file}, item {name!r}"):
                    state, groups = part(name), owners.parameters.get(name)
                    if groups is not None:
                        earlier = {x: x._saved_as for x in item._variables if x._saved_as and x._saved_as in arrays}
                        state = by_name.in_own_order(item, state, groups, earlier | by_name.names_in(items))
                    elif header["version"] == 1:
                        unsaved = {x for x, saved_as in by_name.names_in(items).items() if saved_as not in arrays}
                        state = by_name.with_room_for(unsaved, item, state)
                    checked.enter_context(item._loading(state))
        by_name.restore_loss_scales(items, owners.loss_scales)
        _remember_names(items)


def _owners(items: Items, header: Mapping[str, Any], process: Mapping[str, Array]) -> by_name.Owners:
    if header["version"] == 1:
        require_match(_PROCESS_SPECS | _SCALE_IN_VERSION_1, process)
        return by_name.owners_in_version_1(items, process["loss_scale"], process["good_steps"])
    require_match(_PROCESS_SPECS, process)
    try:
        return msgspec.convert(header, by_name.Owners)
    except msgspec.ValidationError as error:
        raise FileError(f"its metadata is damaged: {error}.") from None


def _process_state() -> dict[str, Array]:
    return {"random": np.array([random.state.seed, random.state.draws, random.state.initialisations], INT64)}


@contextmanager
def _loading_random_state(values: Array) -> Iterator[None]:
    counters = [int(counter) for counter in values]
    if not all(0 <= counter < 2**63 for counter in counters):
        raise FileError(f"the random state {counters} is damaged.")
    yield
    random.state.seed, random.state.draws, random.state.initialisations = counters


@contextmanager
def _blaming(where: str) -> Iterator[None]:
    try:
        yield
    except MinidlError as error:
        error.where = error.where or where
        raise


def _is_item_name(name: object) -> bool:
    return isinstance(name, str) and name != _PROCESS and "/" not in name and name.isprintable()


def _checked(function: str, what: object, path: object) -> Path:
    if tracing.get() is not None:
        raise TraceError(f"{function} cannot be replayed. Call it outside the compiled function.")
    if not isinstance(what, Layer | Mapping) or (isinstance(what, Mapping) and not what):
        raise ArgumentError(
            f"{function} takes a layer, or a dict of one or more layers and optimisers, and then a path, but got "
            f"{type(what).__name__}. Try {function}({{'model': model, 'sgd': sgd}}, path)."
        )
    for name, item in what.items() if isinstance(what, Mapping) else ():
        if not isinstance(item, Layer | Optimizer):
            raise ArgumentError(
                f"{function} takes layers and optimisers, but {name!r} is of type {type(item).__name__}. "
                "Pass the layer or the optimiser itself, and keep other values in a file of your own."
            )
        if not _is_item_name(name):
            raise ArgumentError(f"an item's name is printable text without a '/', such as 'model', but got {name!r}.")
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise ArgumentError(f"{function} takes a file's path, such as 'model.safetensors', but got {path!r:.80}.")
    return Path(path)
