"""Settings, and the Scope that carries them from a layer to its ops and on to their gradients."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from minidl.ir.dtypes import BFLOAT16, FLOAT16
from minidl.support.errors import MinidlError

CONVOLUTION_LIBRARIES = ("cudnn", "miopen")  # A layer that requires one of these engines takes the one that a GPU has.
PRECISIONS = ("fp32", "tf32", "bf16", "fp16")
LOW_PRECISION = {"bf16": BFLOAT16, "fp16": FLOAT16}
DEFAULT_LIMITS = {"fastest": None, "limited_workspace": 2**30, "no_workspace": 0, "autotune": 2**30}
PREFERENCES = tuple(DEFAULT_LIMITS)


class Settings(NamedTuple):
    """The values that `md.settings` sets. `engines` pairs an engine with the op families that it may run."""

    precision: str = "fp32"
    deterministic: bool = False
    prefer: str = "fastest"
    workspace_byte_limit: int | None = None
    engines: tuple[tuple[str, tuple[str, ...]], ...] = ()
    compile: bool = True
    debug_nans: bool = False

    @property
    def limit(self) -> int | None:
        """The most workspace in bytes that one op may have, or None for no limit."""
        if self.workspace_byte_limit is None or self.prefer == "no_workspace":
            return DEFAULT_LIMITS[self.prefer]
        return self.workspace_byte_limit

    @property
    def allows_fusion(self) -> bool:
        """False if an engine of generated kernels is confined, as placement must then judge each op by its family."""
        return not self.engines or all(engine in CONVOLUTION_LIBRARIES for engine, _ in self.engines)

    def allows(self, engine: str, family: str) -> bool:
        """Return whether an engine may run this family of ops."""
        return all(family in families for name, families in self.engines if name == engine)

    def for_layer(self, prefer: str | None, limit: int | None) -> Settings:
        """Return the settings inside a layer. Its own preference wins, and of two limits the smaller one does."""
        limits = [each for each in (limit, self.workspace_byte_limit) if each is not None]
        return self._replace(prefer=prefer or self.prefer, workspace_byte_limit=min(limits, default=None))


class Named(Protocol):
    """A layer, as far as a scope needs one: it can name its children."""

    def _names_below(self) -> dict[int, str]: ...


class Scope(NamedTuple):
    """The settings and the layers in which an op was called. Its gradient runs in the same scope."""

    settings: Settings = Settings()
    layers: tuple[Named, ...] = ()  # The outermost layer comes first. It may be a weak proxy.
    engine: str | None = None  # Convolutions must use this engine, on a device that has it.
    log: Any = None  # This is the ChoiceLog of the innermost convolution layer, if there is one.
    call: str | None = None  # Under `debug_nans`, this names the op and the user's line whose gradient is being taken.
    fixed_sizes: bool = False  # Whether its kernels may be written for its very sizes: see `tuning.solver.Context`.

    @property
    def path(self) -> str:
        """The innermost layer's path, such as "model.2.conv", or "" outside any layer."""
        return self.path_using({})

    def path_using(self, known: dict[int, dict[int, str]]) -> str:
        """Return the path. `known` keeps each parent's names for its layers, for a caller that wants many paths."""
        names = []
        for parent, child in zip(self.layers, self.layers[1:], strict=False):
            if id(parent) not in known:
                known[id(parent)] = parent._names_below()
            names.append(known[id(parent)].get(id(child), type(child).__name__))
        return ".".join(["model", *names]) if self.layers else ""

    @property
    def where(self) -> str | None:
        """The innermost layer's path and class, for an error message, or None outside any layer."""
        return f"{self.path} ({self.layers[-1].__class__.__name__})" if self.layers else None

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Make an error from the block name this scope's layer, unless it names one already."""
        try:
            yield
        except MinidlError as error:
            error.where = error.where or self.where
            raise

    def short_of_memory(self, workspace_bytes: int) -> Scope:
        """Return the scope to try next when that much workspace could not be allocated."""
        return self._replace(settings=self.settings.for_layer(None, workspace_bytes // 2))
