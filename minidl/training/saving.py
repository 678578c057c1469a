"""`md.save` and `md.load`: one layer's weights, or a checkpoint of all that a training run needs to go on."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from minidl.core import random, tensor_file
from minidl.core.device import Device
from minidl.core.device import device as find_device
from minidl.core.errors import ArgumentError, FileError, MinidlError, StateError, TraceError
from minidl.core.graph import tracing
from minidl.core.loss_scale import loss_scale_of
from minidl.core.spec import FLOAT32, INT32, INT64, Array, Spec
from minidl.core.state import require_match
from minidl.core.tensor import Tensor
from minidl.core.tensor_file import TensorFile
from minidl.layers import Layer
from minidl.layers.state import loading, uncopied
from minidl.optim import Optimizer

Items = Mapping[str, Layer | Optimizer]

# A checkpoint's arrays are named "item/array". Those of the process take the one name that no item can have.
_PROCESS = ""
_PROCESS_SPECS = {"random": Spec((3,), INT64), "loss_scale": Spec((), FLOAT32), "good_steps": Spec((), INT32)}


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
    states = {name: _state_of(item) for name, item in items.items()} | {_PROCESS: _process_state(_home(items))}
    arrays = {f"{item}/{name}": array for item, state in states.items() for name, array in state.items()}
    return TensorFile(arrays, {"items": list(items)})


def load(what: Layer | Items, path: str | os.PathLike[str]) -> None:
    """Load a file into a layer, or a checkpoint into a dict like the one saved. If anything is amiss, nothing changes.

    Values go to wherever the Variables are now. A dict may name only some of a checkpoint's items; the random state
    and the loss scale are restored when it names them all.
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
        _load_checkpoint(what, saved, arrays, file)


def _load_checkpoint(items: Items, saved: list[str], arrays: Mapping[str, Array], file: Path) -> None:
    if missing := [name for name in items if name not in saved]:
        raise StateError(
            f"{file} holds {saved}, but not {missing}. Use the names it was saved with. Nothing was loaded."
        )

    def part(item: str) -> dict[str, Array]:
        return {name.partition("/")[2]: array for name, array in arrays.items() if name.startswith(f"{item}/")}

    with ExitStack() as checked:  # every item is checked on the way in, and none is written until the way out
        for name, item in items.items():
            with _blaming(f"{file}, item {name!r}"):
                values = part(name)
                checked.enter_context(loading(item, values) if isinstance(item, Layer) else item._loading(values))
        if items.keys() == set(saved):
            with _blaming(str(file)):
                checked.enter_context(_loading_process_state(_home(items), part(_PROCESS)))


def _process_state(device: Device) -> dict[str, Array]:
    streams, scale = random.state, loss_scale_of(device)
    return {
        "random": np.array([streams.seed, streams.draws, streams.initialisations], INT64),
        "loss_scale": scale.scale.numpy(),
        "good_steps": scale.good_steps.numpy(),
    }


@contextmanager
def _loading_process_state(device: Device, values: Mapping[str, Array]) -> Iterator[None]:
    require_match(_PROCESS_SPECS, values)
    counters, scale = [int(counter) for counter in values["random"]], loss_scale_of(device)
    if not all(0 <= counter < 2**63 for counter in counters) or not 0 < values["loss_scale"] < np.inf:
        raise FileError(f"the random state {counters} or the loss scale {values['loss_scale']} is damaged.")
    yield
    random.state.seed, random.state.draws, random.state.initialisations = counters
    scale.scale.assign(values["loss_scale"])
    scale.good_steps.assign(values["good_steps"])


def _home(items: Items) -> Device:
    """Where training happens. Each device has its own loss scale, and a file names none, so that it can go anywhere."""
    trained = [item._variables[0].device for item in items.values() if isinstance(item, Optimizer)]
    placed = [item._placement()[0] for item in items.values() if isinstance(item, Layer)]
    return next(filter(None, trained + placed), None) or find_device("cpu")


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
