"""A call's arguments, taken apart into the inputs of a program and the key that selects the program."""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from minidl.compiler.guards.roles import is_users
from minidl.core.conversion import from_foreign, is_foreign
from minidl.core.device import Device
from minidl.core.tensor import Tensor, Variable
from minidl.ir.dtypes import FLOAT64, as_dtype
from minidl.ir.layout import order_of
from minidl.ir.scope import Settings
from minidl.ir.spec import Spec
from minidl.support import tree
from minidl.support.errors import DTypeError

Key = object  # Keys are only ever compared.


class Input(NamedTuple):
    """The part of a run-time input that a trace depends on. Its layout is no part: a call copies it in anyway."""

    spec: Spec
    device: Device | None  # None for a NumPy array or a number
    number: bool = False
    gradient: bool = False  # A Tape refuses to differentiate one.
    numpy_scalar: bool = False  # Unlike a Python float, it keeps its type beside an array.

    def spec_for(self, leaf: Any) -> Spec:
        """Return the dense spec that lies most like a value, into which others like it are the cheapest to copy."""
        if isinstance(leaf, Tensor):
            return self.spec.in_order(leaf._spec.order)
        return self.spec.in_order(order_of(leaf.shape, leaf.strides)) if isinstance(leaf, np.ndarray) else self.spec


_NUMBER = Input(Spec((), FLOAT64), None, number=True)
_NUMPY_SCALARS: dict[type, Input] = {
    kind: Input(Spec((), as_dtype(kind)), None, number=True, numpy_scalar=True)
    for kind in (np.float16, np.float32, np.float64)
}
_FOREIGN = object()  # Another library's tensor, which has yet to be converted.


class Same:
    """Compares by identity, and keeps its object alive so that the identity cannot be reused."""

    def __init__(self, thing: object) -> None:
        self.thing = thing

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.thing is self.thing


class AnyOf:
    """Equals the key of any fixed value of one type."""

    def __init__(self, kind: type) -> None:
        self.kind = kind

    def __eq__(self, other: object) -> bool:
        return type(other) is tuple and other[0] is self.kind


def constant_key(leaf: Any) -> Key:
    """What must be equal for a trace that saw this value, and took it as fixed, to serve another."""
    if type(leaf) is float:
        return float, leaf.hex()
    if isinstance(leaf, float | complex | np.generic | np.ndarray):
        array = np.asanyarray(leaf)
        # The bytes of these kinds are addresses, which other objects may come to have.
        elements = list(map(constant_key, array.flat)) if array.dtype.kind in "OT" else array.tobytes()
        return type(leaf), array.shape, array.dtype, elements
    if isinstance(leaf, set | frozenset | slice):
        parts = (leaf.start, leaf.stop, leaf.step) if isinstance(leaf, slice) else leaf
        return type(leaf), tuple(map(constant_key, parts))
    if isinstance(leaf, MethodType):
        return Same(leaf.__self__), Same(leaf.__func__)
    # A class of the user's may call two objects equal that differ in what the function reads.
    by_value = isinstance(leaf, Hashable) and not isinstance(leaf, Tensor) and not is_users(type(leaf).__module__)
    return (type(leaf), leaf) if by_value else Same(leaf)


def _logical(spec: Spec) -> Spec:
    return spec if spec.layout == "native" else Spec(spec.shape, spec.dtype)


def _array_key(array: Any) -> Key:
    """An array is an input, unless no tensor could hold its elements or its class computes in its own way."""
    if type(array) is not np.ndarray and (isinstance(array, np.matrix) or np.ma.is_masked(array)):
        return constant_key(array)
    try:
        return Input(Spec(array.shape, as_dtype(array.dtype)), None)
    except DTypeError:
        return constant_key(array)


def _argument_key(leaf: Any) -> Key:
    if isinstance(leaf, Tensor):
        if isinstance(leaf, Variable):
            return Same(leaf)
        return Input(_logical(leaf._spec), leaf._device, False, leaf._origin is not None)
    if isinstance(leaf, np.ndarray):
        return _array_key(leaf)
    if type(leaf) in (int, bool, str):
        return type(leaf), leaf
    if isinstance(leaf, float | np.floating):
        return _NUMPY_SCALARS.get(type(leaf), _NUMBER)
    return _FOREIGN if is_foreign(leaf) else constant_key(leaf)


def is_number(key: Key) -> bool:
    """Whether a key is that of a float which is a run-time input."""
    return type(key) is Input and key.number


def _state_key(leaf: Any) -> Key:
    if isinstance(leaf, Tensor) and not isinstance(leaf, Variable):
        return Input(_logical(leaf._spec), leaf.device)
    return constant_key(leaf)


class Flat(NamedTuple):
    """A tree of values as its leaves, each with a key. The key of a run-time input is an `Input`."""

    leaves: Sequence[Any]
    structure: tree.Structure | None  # None for a tuple of leaves
    keys: list[Key]

    @classmethod
    def of_arguments(cls, args: tuple[Any, ...], kwargs: dict[str, Any], whole: Container[int] = ()) -> Flat:
        """`whole` has the identities of containers that count as leaves."""
        leaves: Sequence[Any] = args
        structure = None
        if kwargs or not tree.leaf_types.issuperset(map(type, args)):
            leaves, structure = tree.flatten((args, kwargs), (lambda node: id(node) in whole) if whole else None)
            structure = structure if kwargs or not tree.leaf_types.issuperset(map(type, args)) else None
        keys = list(map(_argument_key, leaves))
        if _FOREIGN in keys:
            leaves = [from_foreign(leaf) if key is _FOREIGN else leaf for leaf, key in zip(leaves, keys, strict=True)]
            keys = list(map(_argument_key, leaves))
        # A float in a record is a setting, on which code may branch.
        if structure is not None and any(map(is_number, keys)):
            fixed = zip(leaves, keys, tree.in_records(structure), strict=True)
            keys = [constant_key(leaf) if inside and is_number(key) else key for leaf, key, inside in fixed]
        return cls(leaves, structure, keys)

    @classmethod
    def of_state(cls, values: Sequence[Any], open_numbers: bool = False) -> Flat:
        """What a function leaves in Python's objects for its next call. Only the tensors in it are inputs."""
        leaves, structure = tree.flatten(tuple(values))
        keys = [AnyOf(type(x)) if open_numbers and type(x) in (int, float) else _state_key(x) for x in leaves]
        return cls(leaves, structure, keys)

    def matches(self, other: Flat) -> bool:
        if self.keys != other.keys:
            return False
        mine, theirs = self.structure, other.structure
        # The hashes come first, because comparing the keys of two dicts of gradients would run an op.
        return mine is theirs or (hash(mine) == hash(theirs) and mine == theirs)

    def sizes(self) -> list[Key]:
        """Return the shapes of the inputs that have axes, and the integers that a trace has taken as fixed."""
        shapes = [key.spec.shape for key in self.keys if type(key) is Input and key.spec.shape]
        return [*shapes, *(key for key in self.keys if type(key) is tuple and key[0] in (int, np.int32, np.int64))]

    def with_floats_at(self, positions: Container[int]) -> Flat:
        """A copy that matches any floats at these positions."""
        keys = [_argument_key(self.leaves[n]) if n in positions else key for n, key in enumerate(self.keys)]
        return self._replace(keys=keys)

    def without_values(self) -> Flat:
        """A copy that keeps no input alive."""
        return self._replace(
            leaves=[None if type(key) is Input else leaf for leaf, key in zip(self.leaves, self.keys, strict=True)]
        )

    def __str__(self) -> str:
        keyed = zip(self.leaves, self.keys, strict=True)
        return f"({', '.join(str(key.spec) if isinstance(key, Input) else repr(leaf)[:40] for leaf, key in keyed)})"


def describe_settings(settings: Settings) -> str:
    changed = [f"{name}={v!r}" for name, v in settings._asdict().items() if v != Settings._field_defaults[name]]
    return f" under {', '.join(changed)}" if changed else ""
