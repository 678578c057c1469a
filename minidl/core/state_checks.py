"""Checking saved values against the Variables that are to take them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from minidl.core.conversion import as_array
from minidl.ir.dtypes import FLOATS, Array
from minidl.ir.spec import Spec
from minidl.support.errors import ArgumentError, DTypeError, ShapeError, StateError


def as_arrays(values: Mapping[str, Any]) -> dict[str, Array]:
    if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
        raise ArgumentError(f"a state is a dict from names to arrays, but got {type(values).__name__}.")
    return {name: as_array(value) for name, value in values.items()}


def _listed(label: str, names: Sequence[str]) -> str:
    more = f" and {len(names) - 10} more" if len(names) > 10 else ""
    return f" {label}: {', '.join(names[:10])}{more}." if names else ""


def require_match(expected: Mapping[str, Spec], values: Mapping[str, Array]) -> None:
    """Raise unless the values have just the expected names, each with its shape and its kind of type."""
    missing, surplus = [n for n in expected if n not in values], [n for n in values if n not in expected]
    if missing or surplus:
        names = _listed("Missing", missing) + _listed("Surplus", surplus)
        raise StateError(f"the saved names do not match.{names} Nothing was loaded.")
    for name, spec in expected.items():
        if values[name].shape != spec.shape:
            raise ShapeError(f"{name} has shape {spec.shape}, but {values[name].shape} was saved. Nothing was loaded.")
        if (values[name].dtype in FLOATS) != (spec.dtype in FLOATS):
            raise DTypeError(f"{name} holds {spec.dtype}, but {values[name].dtype} was saved. Nothing was loaded.")


@contextmanager
def loading_by_own_method(owner: Any, values: Mapping[str, Any], can_undo: bool = True) -> Iterator[None]:
    """Call the `load_state_dict` of a user's subclass, and load the old state again if that or the block fails."""
    before = owner.state_dict() if can_undo else None
    try:
        owner.load_state_dict(values)
        yield
    except BaseException:
        if before is not None:
            owner.load_state_dict(before)
        raise
