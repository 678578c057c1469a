"""Settings, and the Scope that carries them from a layer to its ops and on to their gradients."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from minidl.core.arguments import flag, is_integer, one_of
from minidl.core.errors import ArgumentError, StateError
from minidl.core.spec import BFLOAT16, FLOAT16

if TYPE_CHECKING:
    from minidl.core.op import ChoiceLog

PRECISIONS = ("fp32", "tf32", "bf16", "fp16")
LOW_PRECISION = {"bf16": BFLOAT16, "fp16": FLOAT16}
DEFAULT_LIMITS = {"fastest": None, "limited_workspace": 2**30, "no_workspace": 0, "autotune": 2**30}
PREFERENCES = tuple(DEFAULT_LIMITS)
ENGINES = ["cudnn", "cuda", "jit", "numpy"]  # and those of registered solvers
FAMILIES = ("conv", "matmul", "pool", "elementwise", "reduce", "shape", "random", "fused")

_UNITS = {"": 1, **{p: 1000**n for n, p in enumerate("kmgt", 1)}, **{f"{p}i": 1024**n for n, p in enumerate("kmgt", 1)}}


def parse_bytes(size: Any) -> int:
    """A number of bytes, from a whole number or from text such as "64MiB" or "1.5 GB"."""
    if (is_integer(size) or (isinstance(size, float) and size.is_integer())) and size >= 0:
        return int(size)
    pattern = r"\s*([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*(?:([kmgt]i?)?b)?\s*"
    if isinstance(size, str) and (match := re.fullmatch(pattern, size.lower())):
        return int(Fraction(match[1]) * _UNITS[match[2] or ""])
    raise ArgumentError(
        f"a workspace limit is a whole number of bytes, 0 or more, or text such as '64MiB' or '1GB', but got {size!r}."
    )


def format_bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{count} B"


class Settings(NamedTuple):
    precision: str = "fp32"
    deterministic: bool = False
    prefer: str = "fastest"
    workspace_byte_limit: int | None = None
    engines: tuple[tuple[str, tuple[str, ...]], ...] = ()

    @property
    def limit(self) -> int | None:
        """The most workspace that one convolution may have, or None for no limit."""
        if self.workspace_byte_limit is None or self.prefer == "no_workspace":
            return DEFAULT_LIMITS[self.prefer]
        return self.workspace_byte_limit

    def short_of_memory(self, workspace_bytes: int) -> Settings:
        """The settings to try next when that much workspace could not be had."""
        return self.for_layer(None, workspace_bytes // 2)

    def allows(self, engine: str, family: str) -> bool:
        return all(family in families for name, families in self.engines if name == engine)

    def for_layer(self, prefer: str | None, limit: int | None) -> Settings:
        """A layer's own preference wins; of two limits, the smaller."""
        limits = [each for each in (limit, self.workspace_byte_limit) if each is not None]
        return self._replace(prefer=prefer or self.prefer, workspace_byte_limit=min(limits, default=None))


class Named(Protocol):
    """What a scope needs of a layer."""

    def _name_of(self, child: Any) -> str: ...


class Scope(NamedTuple):
    """Where an op was called. Its gradient runs in the same scope."""

    settings: Settings = Settings()
    layers: tuple[Named, ...] = ()  # outermost first
    engine: str | None = None  # required of convolutions, on a device that has it
    log: ChoiceLog | None = None

    @property
    def path(self) -> str:
        """Such as "model.2.conv"; empty outside any layer."""
        names = [parent._name_of(child) for parent, child in zip(self.layers, self.layers[1:], strict=False)]
        return ".".join(["model", *names]) if self.layers else ""

    @property
    def where(self) -> str | None:
        return f"{self.path} ({type(self.layers[-1]).__name__})" if self.layers else None


_scope: ContextVar[Scope] = ContextVar("scope")
_default_scope = Scope()


def current_scope() -> Scope:
    return _scope.get(_default_scope)


@contextmanager
def in_scope(scope: Scope) -> Iterator[None]:
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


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
