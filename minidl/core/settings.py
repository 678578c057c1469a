"""The current scope, and the functions with which users change its settings."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ContextDecorator
from contextvars import ContextVar, Token
from typing import Any

from minidl.core.trace import tracing
from minidl.ir.scope import PRECISIONS, PREFERENCES, Scope, Settings
from minidl.support.arguments import flag, one_of
from minidl.support.context import holding
from minidl.support.errors import ArgumentError, StateError, TraceError
from minidl.support.sizes import parse_bytes

ENGINES = ["cudnn", "cuda", "miopen", "hip", "jit", "numpy"]  # Registering a solver adds its engine.
FAMILIES = ("conv", "matmul", "pool", "elementwise", "reduce", "shape", "random", "fused")

_SWITCHES = dict.fromkeys(["1", "true", "on", "yes"], True) | dict.fromkeys(["0", "false", "off", "no"], False)


def _switch(variable: str, usual: bool) -> bool:
    text = os.environ.get(variable, "").strip()
    if text and text.lower() not in _SWITCHES:
        raise ArgumentError(f"{variable} is {text!r}. Set it to 1 or 0, or unset it.")
    return _SWITCHES.get(text.lower(), usual)


_initial = Settings(compile=_switch("MINIDL_COMPILE", True), debug_nans=_switch("MINIDL_DEBUG_NANS", False))
scope_variable: ContextVar[Scope] = ContextVar("scope")
_default_scope = Scope(_initial)


def current_scope() -> Scope:
    return scope_variable.get(_default_scope)


def in_scope(scope: Scope) -> AbstractContextManager[None]:
    return holding(scope_variable, scope)


def _allow_list(engines: Any) -> tuple[tuple[str, tuple[str, ...]], ...]:
    listed = isinstance(engines, Mapping) and all(isinstance(v, list | tuple | set) for v in engines.values())
    if not listed:
        raise ArgumentError(f"engines maps an engine to its families, like {{'cudnn': ['conv']}}, but got {engines!r}.")
    return tuple(
        (one_of("an engine", name, ENGINES), tuple(sorted(one_of("an op family", f, FAMILIES) for f in families)))
        for name, families in engines.items()
    )


# For each open `with settings(...)`, innermost last, this has the token that restores the scope before it.
_open_blocks: ContextVar[tuple[Token[Scope], ...]] = ContextVar("open blocks", default=())


class _Block(ContextDecorator):
    """A change of the settings. One object serves any number of `with` blocks, on any thread."""

    def __init__(self, changed: Callable[[Settings], Settings]) -> None:
        self._changed = changed

    def __enter__(self) -> None:
        scope = current_scope()
        token = scope_variable.set(scope._replace(settings=self._changed(scope.settings)))
        _open_blocks.set((*_open_blocks.get(), token))

    def __exit__(self, *exception: object) -> None:
        *outer, token = _open_blocks.get()
        _open_blocks.set(tuple(outer))
        scope_variable.reset(token)


def settings(
    *,
    precision: str | None = None,
    deterministic: bool | None = None,
    prefer: str | None = None,
    workspace_byte_limit: int | str | None = None,
    engines: Mapping[str, Iterable[str]] | None = None,
    compile: bool | None = None,
    debug_nans: bool | None = None,
) -> _Block:
    """Change how ops run on this thread, inside a `with` block. What is left out keeps its value.

    `precision` is "fp32", "tf32", "bf16" or "fp16". `deterministic=True` gives the same bits in every run. `prefer` is
    "fastest", "limited_workspace", "no_workspace" or "autotune". `workspace_byte_limit` is in bytes, or text such as
    "64MiB"; inside another limit, the smaller holds. `engines` confines each engine that it names to the op families
    listed for it, so `{"cudnn": []}` turns cuDNN off.

    With `compile=False`, compiled functions run as plain Python, and every op on its own. `debug_nans=True` raises at
    the first op to make a NaN, forward or backward. MINIDL_COMPILE=0 and MINIDL_DEBUG_NANS=1 set these for a process.
    """
    given = precision, deterministic, prefer, workspace_byte_limit, engines
    return _Block(lambda old: _for_debugging(_changed(old, *given), compile, debug_nans))


def set_default_settings(
    *,
    precision: str | None = None,
    deterministic: bool | None = None,
    prefer: str | None = None,
    workspace_byte_limit: int | str | None = None,
    engines: Mapping[str, Iterable[str]] | None = None,
    compile: bool | None = None,
    debug_nans: bool | None = None,
) -> None:
    """Set how ops run in every thread of this process, outside any `with md.settings` block.

    The arguments are those of `settings`. What is left out goes back to minidl's own default.
    """
    global _default_scope
    if scope_variable.get(None) is not None:
        raise StateError("the default settings cannot be set inside md.settings or a layer. Set them beforehand.")
    new = _changed(_initial, precision, deterministic, prefer, workspace_byte_limit, engines)
    _default_scope = Scope(_for_debugging(new, compile, debug_nans))


def _for_debugging(old: Settings, compile: Any, debug_nans: Any) -> Settings:
    new = old if compile is None else old._replace(compile=flag("compile", compile))
    new = new if debug_nans is None else new._replace(debug_nans=flag("debug_nans", debug_nans))
    if tracing.get() is not None and (new.compile < old.compile or new.debug_nans > old.debug_nans):
        raise TraceError(
            "compile=False and debug_nans=True cannot begin inside a compiled function. Put them around its call."
        )
    return new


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
