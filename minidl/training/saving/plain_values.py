"""What a checkpoint holds beside layers and optimisers: numbers, text and arrays, also in lists, tuples and dicts.

A value is JSON in the header. A number, a text, None and a list stand for themselves. Anything else is an object of one
key that names its kind: "array" or "scalar" with the name of an array in the file, "tuple" with a list, or "dict"
with a list of pairs.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from minidl.core.state_checks import require_match
from minidl.core.tensor import Tensor, Variable
from minidl.ir.dtypes import Array, as_dtype
from minidl.support import containers
from minidl.support.errors import ArgumentError, FileError

DEEPEST = 64  # Containers may be nested this deep, which also stops one that holds itself.


def is_state(value: object) -> bool:
    """Whether a value is like a `state_dict`: a dict from names to arrays or tensors."""
    return (
        isinstance(value, Mapping)
        and len(value) > 0
        and "__metadata__" not in value  # safetensors keeps this name for itself.
        and all(isinstance(name, str) and isinstance(x, Tensor | np.ndarray) for name, x in value.items())
    )


def encoded(value: Any, path: str, arrays: dict[str, Any], depth: int = 0) -> Any:
    """Return a value as JSON can hold it. Its arrays are added to `arrays`, under `path` and a number."""
    if isinstance(value, Tensor | np.ndarray | np.number | np.bool_):
        as_dtype(value.dtype)  # This refuses objects and text.
        name = f"{path}{len(arrays)}"
        arrays[name] = value
        return {"scalar" if isinstance(value, np.generic) else "array": name}
    if isinstance(value, bool | int | float | str | None):
        return value
    if depth == DEEPEST or not isinstance(value, list | tuple | Mapping):
        raise ArgumentError(
            f"md.save takes layers and optimisers, and beside them arrays, numbers, text and None in lists and dicts "
            f"up to {DEEPEST} deep, but {path[:-1]!r} holds a {type(value).__name__}. Give a layer a name of its own."
        )
    if isinstance(value, Mapping):
        return {"dict": [[encoded(part, path, arrays, depth + 1) for part in pair] for pair in value.items()]}
    items = [encoded(item, path, arrays, depth + 1) for item in value]
    return items if isinstance(value, list) else {"tuple": items}


def decoded(value: Any, arrays: Mapping[str, Array]) -> Any:
    """Return the value that `encoded` was given, with NumPy arrays for tensors."""

    def decode(value: Any) -> Any:
        match value:
            case list():
                return list(map(decode, value))
            case {"tuple": list(items)}:
                return tuple(map(decode, items))
            case {"dict": list(pairs)}:
                return {decode(key): decode(item) for key, item in pairs}
            case {"array": str(name)}:
                return arrays[name]
            case {"scalar": str(name)}:
                return arrays[name][()]
            case dict():
                raise ValueError(value)
        return value

    try:
        return decode(value)
    except (KeyError, TypeError, ValueError, RecursionError):
        raise FileError(f"its metadata is damaged at the value {value!r:.80}.") from None


def matched(
    entries: Mapping[str, Any], saved: Mapping[str, Any]
) -> tuple[list[tuple[Variable, Array]], dict[str, Any]]:
    """Return the saved values of the Variables among the entries, checked, and those of the entries that have none."""
    variables = dict(containers.search(Variable, entries.items()))
    arrays = dict(containers.search(np.ndarray, [(name, saved[name]) for name in entries]))
    values = {name: arrays[name] for name in variables if name in arrays}
    require_match({name: variable._spec for name, variable in variables.items()}, values)
    plain = {name: saved[name] for name, entry in entries.items() if not containers.search(Variable, [(name, entry)])}
    return [(variable, values[name]) for name, variable in variables.items()], plain
