"""`md.save` and `md.load`: one layer's weights, or a checkpoint of all that a training run needs to go on."""

import os
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from minidl.core import random, tensor_file
from minidl.core.state_checks import loading_by_own_method, require_match
from minidl.core.tensor import Tensor
from minidl.core.tensor_file import TensorFile
from minidl.core.trace import tracing
from minidl.ir.dtypes import FLOAT32, INT32, INT64, Array
from minidl.ir.spec import Spec
from minidl.layers import Layer
from minidl.layers.state import Mismatch, Values, loading, uncopied
from minidl.optim import Optimizer
from minidl.support.arguments import flag
from minidl.support.errors import ArgumentError, FileError, MinidlError, StateError, TraceError
from minidl.support.interrupts import uninterrupted
from minidl.training.saving import by_name, plain_values
from minidl.training.saving.by_name import Items as Items

CHECKPOINT_VERSION = 2

# A checkpoint's arrays are named "item/array". Those of the process take the one name that no item can have.
_PROCESS = ""
_PROCESS_SPECS = {"random": Spec((3,), INT64)}
_SCALE_IN_VERSION_1 = {"loss_scale": Spec((), FLOAT32), "good_steps": Spec((), INT32)}


def save(what: Layer | Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Write a safetensors file. If that fails halfway, any earlier file at `path` is untouched.

    A layer, or a dict of arrays, is saved as weights. Any other dict, such as `{"model": model, "sgd": sgd}`, is saved
    as a checkpoint, which also holds the random state and fp16's loss scale. Beside layers and optimisers, the dict may
    hold arrays, numbers, text and None, also in lists and dicts.
    """
    file = _checked("md.save", what, path)
    if isinstance(what, Layer) or plain_values.is_state(what):
        state = _state_of(what)
        tensor_file.write(file, TensorFile(state, header_for(state)))
    else:
        tensor_file.write(file, checkpoint(what))


def header_for(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a file's header says of a layer's values: the layers that had none."""
    return {"unused": state.unused} if isinstance(state, Values) and state.unused else {}


def _state_of(item: Layer | Optimizer | Mapping[str, Any]) -> Mapping[str, Tensor | Array]:
    """Return an item's `state_dict`. Unless a subclass has its own, the Variables are not copied, to spare memory."""
    if isinstance(item, Mapping):
        return item
    if isinstance(item, Layer):
        return uncopied(item) if type(item).state_dict is Layer.state_dict else item.state_dict()
    return item._uncopied() if type(item).state_dict is Optimizer.state_dict else item.state_dict()


def _items_in(entries: Mapping[str, Any]) -> Items:
    return {name: entry for name, entry in entries.items() if isinstance(entry, Layer | Optimizer)}


def checkpoint(entries: Mapping[str, Any]) -> TensorFile:
    """Return a checkpoint's content. It holds the Variables themselves, so write it before they change."""
    items = _items_in(entries)
    states = {name: _state_of(x) for name, x in entries.items() if name in items or plain_values.is_state(x)}
    header: dict[str, Any] = {"version": CHECKPOINT_VERSION, "items": list(states)}
    if unused := [f"{item}/{path}" for item, state in states.items() for path in header_for(state).get("unused", ())]:
        header["unused"] = unused
    states[_PROCESS] = _process_state()
    arrays = {f"{item}/{name}": array for item, state in states.items() for name, array in state.items()}
    if others := {name: x for name, x in entries.items() if name not in states}:
        header["values"] = {name: plain_values.encoded(x, f"{name}/", arrays) for name, x in others.items()}
    _remember_names(items)
    return TensorFile(arrays, header | msgspec.to_builtins(by_name.owners_in(items, by_name.loose_names_in(entries))))


def _remember_names(items: Items) -> None:
    """Let an optimiser that is loaded on its own find the names that its parameters have in the checkpoint."""
    for variable, name in by_name.names_in(items).items():
        variable._saved_as = name


def load(what: Any, path: str | os.PathLike[str] | None = None, *, strict: bool = True) -> Any:
    """Load a file into a layer, or a checkpoint into a dict like the one saved. If anything is amiss, nothing changes.

    Values go to wherever the Variables are now. A dict may name only some of a checkpoint's items; the random state
    is restored when it names them all. An optimiser's state goes to its parameters by their names in the layers. The
    result is a dict of the checkpoint's other values, such as its epoch. The given dict gets those that it names.

    `md.load(path)` only reads a file into a dict. For a layer, `strict` and the result are those of `load_state_dict`.
    """
    if path is None:
        file = _checked_path("md.load", what)
        return _as_dict(tensor_file.read(file), file)
    file = _checked("md.load", what, path)
    if isinstance(what, Layer) or flag("strict", strict):
        return restore(what, tensor_file.read(file), file, strict)
    raise ArgumentError(
        "strict=False is for one layer. Try model.load_state_dict(md.load(path)['model'], strict=False)."
    )


class _Contents(msgspec.Struct):
    """The part of a header that says what the file holds."""

    items: list[str] | None = None  # Weights have none.
    values: dict[str, Any] = {}
    unused: list[str] = []


def _contents(content: TensorFile, file: Path) -> _Contents:
    try:
        found = msgspec.convert(content.header, _Contents)
    except msgspec.ValidationError as error:
        raise FileError(f"{file} is damaged: its metadata should list the items' names and values ({error}).") from None
    if found.items is not None and not ((found.items or found.values) and all(map(_is_item_name, found.items))):
        raise FileError(f"{file} is damaged: its metadata should list the items' names, but has {found.items!r:.80}.")
    return found


def _part(content: TensorFile, item: str, unused: Iterable[str] = ()) -> Values:
    """Return the arrays of one item of a checkpoint."""
    start = f"{item}/"
    arrays = {name.removeprefix(start): array for name, array in content.arrays.items() if name.startswith(start)}
    return Values(arrays, [path.removeprefix(start) for path in unused if path.startswith(start)])


def _as_dict(content: TensorFile, file: Path) -> dict[str, Any]:
    found = _contents(content, file)
    if found.items is None:
        return Values(content.arrays, found.unused)
    with _blaming(str(file)):
        values = {name: plain_values.decoded(each, content.arrays) for name, each in found.values.items()}
    return {item: _part(content, item, found.unused) for item in found.items} | values


def restore(what: Layer | Mapping[str, Any], content: TensorFile, file: Path, strict: bool = True) -> Any:
    """Load a file's `content` into a layer or a dict, as `load` does."""
    found, saved = _contents(content, file), _as_dict(content, file)
    if isinstance(what, Layer):
        if found.items is not None:
            raise FileError(
                f"{file} is a checkpoint of {list(saved)}, not one layer's weights. "
                f"Name what to load, as in md.load({{{next(iter(saved))!r}: ...}}, path)."
            )
        with _blaming(str(file)):  # A subclass's own method need not take the option.
            mismatch: Mismatch = what.load_state_dict(saved) if strict is True else what.load_state_dict(saved, strict)
            return mismatch
    items = _items_in(what)
    if found.items is None and items:
        raise FileError(f"{file} holds one layer's weights, not a checkpoint. Use md.load(layer, path).")
    if missing := [name for name in what if name not in ((found.items or ()) if name in items else saved)]:
        raise StateError(f"{file} holds {list(saved)!r:.400}, but not {missing}. Use its names. Nothing was loaded.")
    others = {name: entry for name, entry in what.items() if name not in items}
    with uninterrupted():
        with _blaming(str(file)):
            writes, replaced = plain_values.matched(others, saved)
        if items:
            _load_items(what, saved, content, file, whole=what.keys() >= set(found.items or ()))
        for variable, value in writes:
            variable.assign(value)
        if isinstance(what, MutableMapping):
            what.update(replaced)
    return {name: saved[name] for name in saved if name in found.values or name in others}


def _restoring(layer: Layer, values: Values) -> AbstractContextManager[Any]:
    """Return a context that loads the values unless its block fails, by any `load_state_dict` of a subclass."""
    if type(layer).load_state_dict is Layer.load_state_dict:
        return loading(layer, values)
    return loading_by_own_method(layer, values, can_undo=all(each._built for _, each in layer._named_layers()))


def _load_items(
    entries: Mapping[str, Any], saved: Mapping[str, Values], content: TensorFile, file: Path, whole: bool
) -> None:
    """Load the layers and optimisers of a checkpoint and, if they are its `whole`, the random state."""
    (arrays, header), items = content, _items_in(entries)
    process, part = _part(content, _PROCESS), saved.__getitem__
    # Every item is checked on the way in, and none is written until the way out.
    with ExitStack() as checked:
        for name, item in items.items():
            if isinstance(item, Layer):  # Layers come first, as loading builds them and so names their Variables.
                with _blaming(f"{file}, item {name!r}"):
                    checked.enter_context(_restoring(item, part(name)))
        with _blaming(str(file)):
            owners = _owners(items, header, process)
            if whole:
                checked.enter_context(_loading_random_state(process["random"]))
        for name, item in items.items():
            if isinstance(item, Optimizer):
                with _blaming(f"{file}, item {name!r}"):
                    state: Mapping[str, Array] = part(name)
                    if (groups := owners.parameters.get(name)) is not None:
                        wanted = {each for group in groups for each in group}
                        item._take_latecomers(
                            x for x, saved_as in by_name.names_in(items).items() if saved_as in wanted
                        )
                        earlier = {x: x._saved_as for x in item._variables if x._saved_as and x._saved_as in arrays}
                        names = by_name.loose_names_in(entries) | earlier | by_name.names_in(items)
                        state = by_name.in_own_order(item, state, groups, names)
                    elif header["version"] == 1:
                        unsaved = {x for x, saved_as in by_name.names_in(items).items() if saved_as not in arrays}
                        state = by_name.with_room_for(unsaved, item, state)
                    checked.enter_context(item._restoring(state))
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
    """Make an error inside the block say `where` it was met."""
    try:
        yield
    except MinidlError as error:
        error.where = error.where or where
        raise


def _is_item_name(name: object) -> bool:
    return isinstance(name, str) and name != _PROCESS and "/" not in name and name.isprintable()


def _checked(function: str, what: object, path: object) -> Path:
    """Return the path, having checked the arguments of `md.save` or `md.load`."""
    if not isinstance(what, Layer | Mapping) or (isinstance(what, Mapping) and not what):
        raise ArgumentError(
            f"{function} takes a layer, or a dict of one or more layers, optimisers and values, and then a path, "
            f"but got {type(what).__name__}. Try {function}({{'model': model, 'sgd': sgd}}, path)."
        )
    for name in what if isinstance(what, Mapping) and not plain_values.is_state(what) else ():
        if not _is_item_name(name):
            raise ArgumentError(f"an item's name is printable text without a '/', such as 'model', but got {name!r}.")
    return _checked_path(function, path)


def _checked_path(function: str, path: object) -> Path:
    if tracing.get() is not None:
        raise TraceError(f"{function} cannot be replayed. Call it outside the compiled function.")
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise ArgumentError(f"{function} takes a file's path, such as 'model.safetensors', but got {path!r:.80}.")
    return Path(path)
