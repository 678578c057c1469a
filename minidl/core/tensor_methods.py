"""What Tensor and Variable need of the ops. Ops make tensors, so `ops/methods.py` hands these down."""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType
from typing import Any, Generic, NamedTuple, NoReturn, Protocol, TypeVar

from minidl.core.device import Device
from minidl.ir.dtypes import Array, DType
from minidl.ir.layout import Order

# These stand for Tensor and Variable, whose module imports this one.
T = TypeVar("T")
V = TypeVar("V")
T_co = TypeVar("T_co", covariant=True)


class Methods(NamedTuple, Generic[T, V]):
    """The functions that a tensor's methods call."""

    primitive: Callable[..., T]
    power: Callable[[Any, Any], T]
    matmul: Callable[[Any, Any], T]
    subscript: Callable[[T, Any], T]
    at: Callable[[T], Indexer[T]]
    reshape: Callable[[T, Any], T]
    transpose: Callable[[T, Any], T]
    method: Callable[..., T]
    convert: Callable[[T, DType, Order | None], T]
    move: Callable[[T, Device], T]
    assign: Callable[[V, Any], None]
    relocate: Callable[[list[V], Device], None]
    duplicate: Callable[[Any], Any]
    as_array: Callable[[Any], Array]
    read: Callable[[T], Array]
    export: Callable[[T], Any]
    call_ufunc: Callable[..., Any]
    call_function: Callable[..., Any]
    refuse_read: Callable[[T], NoReturn]
    refuse_copy_with_gradient: Callable[[T], None]
    refuse_store_with_gradient: Callable[[T, FrameType | None], None]


class Updates(Protocol[T_co]):
    """What `x.at[index]` is: see `ops/subscripts.py`."""

    def get(self) -> T_co: ...
    def set(self, values: Any) -> T_co: ...
    def add(self, values: Any) -> T_co: ...
    def multiply(self, values: Any) -> T_co: ...
    def max(self, values: Any) -> T_co: ...
    def min(self, values: Any) -> T_co: ...


class Indexer(Protocol[T_co]):
    def __getitem__(self, index: Any) -> Updates[T_co]: ...
