"""The current scope, and the functions with which users change its settings."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from minidl.ir.scope import PRECISIONS, PREFERENCES, Scope, Settings
from minidl.support.arguments import flag, one_of
from minidl.support.context import holding
from minidl.support.errors import ArgumentError, StateError
from minidl.support.sizes import parse_bytes

ENGINES = ["cudnn", "cuda", "jit", "numpy"]  # and those of registered solvers
FAMILIES = ("conv", "matmul", "pool", "elementwise", "reduce", "shape", "random", "fused")

_scope: ContextVar[Scope] = ContextVar("scope")
_default_scope = Scope()


def current_scope() -> Scope:
    return _scope.get(_default_scope)


def in_scope(scope: Scope) -> AbstractContextManager[None]:
    return holding(_scope, scope)


def _allow_list(engines: Any) -> tuple[tuple[str, tuple[str, ...]], ...]:
    listed = isinstance(engines, Mapping) and all(isinstance(v, list | tuple | set) for v in engines.values())
    if not listed:
        raise ArgumentError(f"engines maps an engine to its families, like {{'cudnn': ['conv']}}, but got {engines!r}.")
    return tuple(
        (one_of("an engine", name, ENGINES), tuple(sorted(one_of("an op family", f, FAMILIES) for f in families)))
        for name, families in engines.items()
    )


@contextmanager
def settings(
    *,
    precision: str | None = None,
    deterministic: bool | None = None,
    prefer: str | None = None,
    workspace_byte_limit: int | str | None = None,
    engines: Mapping[str, Iterable[str]] | None = None,
) -> Iterator[None]:
    """Change how ops run on this thread, inside a `with` block. What is left out keeps its value.

    `precision` is "fp32", "tf32", "bf16" or "fp16". `deterministic=True` gives the same bits in every run. `prefer` is
    "fastest", "limited_workspace", "no_workspace" or "autotune". `workspace_byte_limit` is in bytes, or text such as
    "64MiB"; inside another limit, the smaller holds. `engines` confines each engine that it names to the op families
    listed for it, so `{"cudnn": []}` turns cuDNN off.
    """
    scope = current_scope()
    new = _changed(scope.settings, precision, deterministic, prefer, workspace_byte_limit, engines)
    with in_scope(scope._replace(settings=new)):
        yield


def set_default_settings(
    *,
    precision: str | None = None,
    deterministic: bool | None = None,
    prefer: str | None = None,
    workspace_byte_limit: int | str | None = None,
    engines: Mapping[str, Iterable[str]] | None = None,
) -> None:
    """Set how ops run in every thread of this process, outside any `with md.settings` block.

    The arguments are those of `settings`. What is left out goes back to minidl's own default.
    """
    global _default_scope
    if _scope.get(None) is not None:
        raise StateError("the default settings cannot be set inside md.settings or a layer. Set them beforehand.")
    _default_scope = Scope(_changed(Settings(), precision, deterministic, prefer, workspace_byte_limit, engines))


def _changed(old: Settings, precision: Any, deterministic: Any, prefer: Any, limit: Any, engines: Any) -> Settings:
    new = old.for_layer(
        None if prefer is None else one_of("prefer", prefer, PREFERENCES),
        None if limit is None else parse_bytes(limit),
    )
    if precision is not None:
        new = new._replace(precision=one_of("precision", precision, PRECISIONS))
    if deterministic is not None:
        new = new._replace(deterministic=flag("deterministic", deterministic))
    if engines is not None:
        new = new._replace(engines=_allow_list(engines))
    refuse_timed_determinism(new)
    return new


def refuse_timed_determinism(settings: Settings) -> None:
    if settings.deterministic and settings.prefer == "autotune":
        raise ArgumentError(
            "deterministic=True cannot go with prefer='autotune', whose choice depends on timing. "
            "Use prefer='fastest' or 'limited_workspace'."
        )
