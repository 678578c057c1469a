"""The compiled function: a bounded cache of programs, and the arena that they share."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, NamedTuple, overload

from minidl.compiler.arena import Arena
from minidl.compiler.compiled_layer import CompiledLayer, compiled_layer
from minidl.compiler.explain import Explanation, explain
from minidl.compiler.lowering import lower
from minidl.compiler.program import Program
from minidl.compiler.tracing.arguments import Flat, Key, describe_settings
from minidl.compiler.tracing.recording import Recording
from minidl.compiler.tracing.replay import Replay
from minidl.compiler.tracing.tracer import Tracer
from minidl.core.dispatch import open_tapes
from minidl.core.settings import current_scope
from minidl.core.trace import tracing
from minidl.ir.scope import Settings
from minidl.layers.calling import observers
from minidl.layers.layer import Layer
from minidl.support.containers import Wrapper
from minidl.support.context import without_collecting
from minidl.support.errors import ArgumentError, DeviceMemoryError
from minidl.support.sizes import parse_bytes

CACHED_PROGRAMS = 32
TRACES_BEFORE_WARNING = 8
_IDLE_LIMIT = (
    "this memory_limit has no effect, as the call is under a Tape or inside another compiled function. Compile the "
    "whole step, with its Tape, and give that the limit."
)


Circumstances = tuple[Settings, bool]


def _circumstances() -> Circumstances:
    """What a trace depends on besides its arguments and guards: the settings, and whether a layer is the caller."""
    scope = current_scope()
    return scope.settings, bool(scope.layers)


def _lowered(recording: Recording, will_run: bool, fixed_sizes: bool, arena: Arena) -> Program:
    """Return a trace's program. It is made again if another thread's convolution reorders a Variable meanwhile."""
    while True:
        specs = [variable._spec for variable in recording.graph.reads]
        with without_collecting():
            program = Program(lower(recording.graph, recording.device, will_run, fixed_sizes))
            try:
                arena.fit(program)
            except DeviceMemoryError:
                if fixed_sizes:
                    raise
                fixed_sizes = True  # Fusion then stores less, so a limit that suits a batch suits a smaller one.
                continue
        if specs == [variable._spec for variable in recording.graph.reads]:
            return program


class _Entry(NamedTuple):
    circumstances: Circumstances
    replay: Replay
    program: Program


class Compiled(Wrapper):
    """A function that is traced on its first call with each kind of arguments, and replayed from then on.

    Its programs share one arena, so the threads that call it take turns. Two functions may share an arena too, and
    so a memory limit.
    """

    # Its dict is left to the user.
    __slots__ = ("_arena", "_entries", "_first_sizes", "_tracer", "_traces")

    def __init__(self, function: Callable[..., Any], arena: Arena | None = None) -> None:
        functools.update_wrapper(self, function, updated=())
        self._entries: list[_Entry] = []  # the latest used first
        self._arena = arena or Arena()
        self._tracer = Tracer()
        self._traces = 0
        self._first_sizes: dict[int, list[Key]] = {}  # By their number, since other arguments make another function.

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """As a method, it is compiled for each object separately, unless that is a class or has only slots."""
        if instance is None or not hasattr(self.__wrapped__, "__get__"):
            return self
        if not isinstance(getattr(instance, "__dict__", None), dict):
            return MethodType(self, instance)
        methods: _Methods | None = vars(instance).get("_compiled_methods")
        if methods is None or methods.owner != id(instance):  # A shallow copy has the original's.
            methods = vars(instance)["_compiled_methods"] = _Methods(id(instance))
        if self not in methods.bound:
            method = self.__wrapped__.__get__(instance, owner)
            methods.bound.setdefault(self, Compiled(method, Arena(self._arena.limit)))
        return methods.bound[self]

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A module's own function is pickled by its name. Any other copy wraps a copy, and is traced afresh."""
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return Compiled, (self.__wrapped__, self._arena)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        settings = current_scope().settings
        is_recorded = tracing.get() is not None or open_tapes.get()
        # Whoever is listening must see the ops.
        if is_recorded or observers.get() or settings.debug_nans or not settings.compile:
            if is_recorded and self._arena.limit is not None:
                warnings.warn(_IDLE_LIMIT, stacklevel=2)
            return self.__wrapped__(*args, **kwargs)
        with self._arena.turn:
            (_, replay, program), leaves = self._find(args, kwargs) or self._trace(args, kwargs)
            with program.device.exclusive:
                outputs = self._arena.executor_of(program).run(replay.inputs_from(leaves))
            return replay.outcome.deliver(outputs, leaves, (args, kwargs))

    def explain(self, *args: Any, profile: bool = False, **kwargs: Any) -> Explanation:
        """What a call with these arguments would launch, and the memory that it would need. No Variable changes.

        Nothing is allocated or run unless `profile` is true; then each launch is timed, with the arguments' own
        integers and masks, and random floats.
        """
        with self._arena.turn:
            (_, replay, program), leaves = self._find(args, kwargs) or self._trace(args, kwargs, will_run=False)
            with program.device.exclusive:
                return explain(program, self._arena, profile, [leaves[n] for n in replay.input_positions])

    def _program_for(self, /, *args: Any, **kwargs: Any) -> Program:
        with self._arena.turn:
            entry, _ = self._find(args, kwargs) or self._trace(args, kwargs, will_run=False)
        return entry.program

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_Entry, Sequence[Any]] | None:
        arguments, circumstances = Flat.of_arguments(args, kwargs, self._tracer.whole), _circumstances()
        for position, entry in enumerate(self._entries):
            if entry.circumstances == circumstances and (leaves := entry.replay.leaves_for(arguments)) is not None:
                if position:
                    self._entries.insert(0, self._entries.pop(position))
                return entry, leaves
        return None

    def _trace(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], will_run: bool = True
    ) -> tuple[_Entry, Sequence[Any]]:
        self._count_trace(Flat.of_arguments(args, kwargs, self._tracer.whole))
        self._entries = [entry for entry in self._entries[: CACHED_PROGRAMS - 1] if not entry.program.is_stale()]
        self._arena.make_way()
        earlier = [entry.replay for entry in self._entries]
        recording, replay, reusable = self._tracer.trace(self.__wrapped__, args, kwargs, earlier)
        if not will_run:
            recording.undo()
        # Sizes that have changed once will change again, so only the first get kernels of their own.
        sizes = replay.arguments.sizes()
        fixed_sizes = self._first_sizes.setdefault(len(sizes), sizes) == sizes
        try:
            entry = _Entry(_circumstances(), replay, _lowered(recording, will_run, fixed_sizes, self._arena))
        except DeviceMemoryError:
            recording.undo()
            raise
        if reusable:
            self._entries.insert(0, entry)
        return entry, recording.leaves

    def _count_trace(self, arguments: Flat) -> None:
        self._traces += 1
        if self._traces == TRACES_BEFORE_WARNING:
            warnings.warn(
                f"{getattr(self, '__name__', 'a compiled function')} is being traced for the {self._traces}th time, "
                f"because {self._cause_of_tracing(arguments)}. Tracing is slow: keep shapes and layers fixed, and pass "
                "what changes as a tensor, an array or a number.",
                stacklevel=4,
            )

    def _cause_of_tracing(self, arguments: Flat) -> str:
        now = _circumstances()
        for circumstances, replay, _ in self._entries:
            if circumstances == now and replay.arguments.matches(arguments):
                if changed := replay.guards.broken():
                    return changed[0].describe_change()
                if replay.fixed:
                    return "its code needs the value of a float argument, and that has changed"
                if replay.steps:
                    return "a branch on an integer argument has gone another way"
                if replay.carried:
                    return f"what it keeps in `{replay.carried[0].path}` or the like has changed in shape or in kind"
                return "its arguments include one tensor twice, or one that it also has from elsewhere"
        if not self._entries:
            return "it makes an object anew at each call"
        (settings, _), latest, _ = self._entries[0]
        return f"it got {arguments}{describe_settings(now[0])} after {latest.arguments}{describe_settings(settings)}"


class _Methods:
    """An object's compiled methods. A copy of the object starts without any."""

    def __init__(self, owner: int | None = None) -> None:
        self.owner = owner
        self.bound: dict[Compiled, Compiled] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Methods, ()


@overload
def compile(function: Layer, *, memory_limit: int | str | None = None) -> Any: ...
@overload
def compile(function: Callable[..., Any], *, memory_limit: int | str | None = None) -> Compiled: ...
@overload
def compile(*, memory_limit: int | str | None = None) -> Callable[[Callable[..., Any]], Compiled]: ...
def compile(function: Any = ..., *, memory_limit: int | str | None = None) -> Any:
    """Make a function of tensors fast. It computes the same as before, within rounding.

    Its Python code runs only while it is traced. Tensors, arrays and numbers among the arguments are inputs. It is
    traced again for other shapes, dtypes, arguments or settings, and when an attribute, a global or anything else that
    it read has changed. What a replay could not repeat, such as counting in Python or drawing from NumPy, is an error.
    `print` and logging happen only while it is traced.

    `memory_limit`, in bytes or as text such as "8GiB", bounds all the memory of a call: the weights and optimiser state
    that it uses, its arguments and results, activations and workspace. It is met by computing values again. If it
    cannot be, the error gives the least limit that can. With no limit, a call that would not fit the free memory is
    made to. As a decorator, write `@md.compile(memory_limit="8GiB")`.

    The result has `explain(*args, profile=False)`, which says what a call would launch and changes nothing. Print that,
    or read its `peak_bytes` and its `launches`, each with `op`, `layers`, `engine`, `algorithm`, `workspace_bytes`,
    `passed_over`, `recomputed` and, if profiled, `seconds` and `floor_seconds`. `recompute_cost` is the share of time
    that computing values again adds. Its `graph` prints as one node a line, with each value's dtype, shape and layout.

    A compiled layer is still that layer, with the same attributes, methods and Variables.
    """
    limit = None if memory_limit is None else parse_bytes(memory_limit, "a memory limit")
    if function is ...:
        return functools.partial(compile, memory_limit=limit)
    if not callable(function):
        raise ArgumentError(f"md.compile takes a function or a layer, but got {type(function).__name__}.")
    if isinstance(function, CompiledLayer) and limit is not None:
        function = function.__wrapped__
    compiled = functools.partial(_compiled_within, limit)  # Unlike a closure, this can be pickled with a layer.
    return compiled_layer(function, compiled) if isinstance(function, Layer) else compiled(function)


def _compiled_within(limit: int | None, function: Callable[..., Any]) -> Compiled:
    return Compiled(function, Arena(limit))
