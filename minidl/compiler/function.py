"""The compiled function: a bounded cache of programs, and the arena that they share."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from minidl.compiler.explain import Explanation, explain
from minidl.compiler.guards import Guards
from minidl.compiler.lowering import lower
from minidl.compiler.program import Arena, Program
from minidl.compiler.trace import Arguments, Traced, trace
from minidl.core import tree
from minidl.core.dispatch import open_tapes
from minidl.core.errors import ArgumentError
from minidl.core.graph import tracing
from minidl.layers.calling import observers

CACHED_PROGRAMS = 32
TRACES_BEFORE_WARNING = 8


class _Entry(NamedTuple):
    key: Hashable
    arguments: str  # described for a warning
    traced: Traced
    guards: Guards
    program: Program


class Compiled:
    """A function that is traced on its first call with each kind of arguments, and replayed from then on."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._entries: list[_Entry] = []  # the latest used first
        self._arena = Arena()
        self._traces = 0

    def __get__(self, instance: Any, owner: Any = None) -> Compiled:
        """As a method, it is compiled for each object separately."""
        if instance is None:
            return self
        methods: _Methods = vars(instance).setdefault("_compiled_methods", _Methods())
        if self not in methods.bound:
            methods.bound[self] = Compiled(self._function.__get__(instance, owner))
        return methods.bound[self]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if tracing.get() is not None or open_tapes.get() or observers.get():  # whoever is listening must see the ops
            return self._function(*args, **kwargs)
        arguments = Arguments.of(args, kwargs)
        entry = self._entry_for(arguments)
        outputs = iter(entry.program.run(entry.traced.inputs_for(arguments), self._arena))
        leaves = [next(outputs) if leaf is Traced else leaf for leaf in entry.traced.result_leaves]
        return tree.unflatten(entry.traced.result_structure, iter(leaves))

    def explain(self, *args: Any, profile: bool = False, **kwargs: Any) -> Explanation:
        """What a call with these arguments would launch, and the memory that it would need. No Variable changes.

        Nothing is allocated or run unless `profile` is true; then each launch is timed on scratch memory.
        """
        return explain(self._entry_for(Arguments.of(args, kwargs)).program, profile)

    def _entry_for(self, arguments: Arguments) -> _Entry:
        for position, entry in enumerate(self._entries):
            if entry.key == arguments.key and entry.guards.hold():
                if position:
                    self._entries.insert(0, self._entries.pop(position))
                return entry
        self._count_trace(arguments)
        self._entries = [entry for entry in self._entries[: CACHED_PROGRAMS - 1] if not entry.program.is_stale()]
        self._arena.keep_only([entry.program for entry in self._entries])
        traced, recording = trace(self._function, arguments)
        program = lower(recording.graph, traced.device)
        self._entries.insert(
            0, _Entry(arguments.key, str(arguments), traced, Guards(recording.watched.values()), program)
        )
        return self._entries[0]

    def _count_trace(self, arguments: Arguments) -> None:
        self._traces += 1
        if self._traces == TRACES_BEFORE_WARNING and self._entries:
            same = next((entry for entry in self._entries if entry.key == arguments.key), None)
            cause = same.guards.change() if same else f"it got {arguments} after {self._entries[0].arguments}"
            warnings.warn(
                f"{getattr(self, '__name__', 'a compiled function')} is being traced for the {self._traces}th time, "
                f"because {cause}. Tracing is slow: keep shapes and layers fixed, and pass changing numbers as floats.",
                stacklevel=4,
            )


class _Methods:
    """An object's compiled methods. A copy of the object starts without any."""

    def __init__(self) -> None:
        self.bound: dict[Compiled, Compiled] = {}

    def __deepcopy__(self, memo: object) -> _Methods:
        return _Methods()


def compile(function: Callable[..., Any]) -> Compiled:
    """Make a function of tensors fast. It computes the same as before, within rounding.

    Its Python code runs only while it is traced, so values that it reads from globals or closures are fixed then.
    Tensors, NumPy arrays and floats among the arguments are inputs. Their shapes and dtypes, every other argument, the
    settings and the state of the layers used decide whether an earlier trace can be replayed.

    The result has `explain(*args, profile=False)`, which says what a call would launch and changes nothing. Print that,
    or read its `peak_bytes` and its `launches`, each with `op`, `layers`, `engine`, `algorithm`, `workspace_bytes`,
    `passed_over` and, if profiled, `seconds` and `floor_seconds`.
    """
    if not callable(function):
        raise ArgumentError(f"md.compile takes a function or a layer, but got {type(function).__name__}.")
    return Compiled(function)
