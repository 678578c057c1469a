"""Watching a function run, through Python's profiling hook, to learn which code it runs and what it does once only."""

from __future__ import annotations

import gc
import os
import random
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from types import CodeType, FrameType, MethodWrapperType
from typing import Any

from minidl.compiler.guards.bytecode import accesses
from minidl.compiler.guards.chains import follow_frame
from minidl.compiler.guards.introspection import holds_traced
from minidl.compiler.guards.layer_members import LayerMembers
from minidl.compiler.guards.locations import Answer, Source
from minidl.compiler.guards.reads import Reads
from minidl.compiler.guards.roles import Role, is_ours, is_users, module_of, role_of
from minidl.compiler.guards.side_effects import (
    DRAW_WITH_OPS,
    FILE_SYSTEM,
    PASS_IT_IN,
    Effect,
    effect_of_builtin,
    is_opaque_iterator,
)
from minidl.core import loss_scale
from minidl.core.random import initialisation_generator
from minidl.core.tensor import Variable
from minidl.core.trace import Trace, tracing
from minidl.layers import calling, state
from minidl.layers.layer import Layer
from minidl.support.errors import TraceError


def _handles_signal(frame: FrameType) -> bool:
    """Whether a new frame is a signal's handler, which is given the frame that it has interrupted."""
    values = [part for value in frame.f_locals.values() for part in (value[:3] if type(value) is tuple else [value])]
    return any(value is frame.f_back for value in values)


class Observer:
    """Tells `reads` of each frame that runs, and collects the effects that leave no mark in any location."""

    def __init__(self, reads: Reads, by_line: bool = False) -> None:
        # The lines that have run. They cannot be watched while a debugger or a coverage tool has the tracing hook.
        self._lines: dict[CodeType, set[int]] | None = defaultdict(set) if by_line and not sys.gettrace() else None
        self._cached_call: tuple[FrameType, Any] | None = None  # With the trace that goes on when it returns.
        self.effects: list[Effect] = []
        self._reads, self._members = reads, LayerMembers(reads)
        self._root: FrameType | None = None
        self._ignored: FrameType | None = None  # Nothing counts until this frame returns, or its `print` does.
        self._afterwards: Callable[[], None] | None = None
        self._thread, self._collecting = threading.get_ident(), False

    def call(self, trace: Trace, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        profiler, self._root, hook = sys.getprofile(), sys._getframe(), self._hook()
        # The collector runs callbacks and finalisers that are no part of the function. These two bracket them.
        gc.callbacks.insert(0, self._before_collection)
        gc.callbacks.append(self._after_collection)
        if self._lines is not None:
            sys.settrace(self._on_frame)
        trace.hook = hook
        sys.setprofile(hook)
        try:
            result = function(*args, **kwargs)
            if sys.getprofile() is not hook:
                raise TraceError("a profiler was started inside a compiled function. Start it around the call instead.")
            if self._lines is not None and sys.gettrace() != self._on_frame:
                raise TraceError("a debugger was started inside a compiled function. Start it before the call instead.")
            return result
        finally:
            if sys.gettrace() == self._on_frame:
                sys.settrace(None)
            sys.setprofile(profiler if callable(profiler) else None)
            # Before Python 3.12, cProfile can only be put back in its own way.
            if profiler is not None and hasattr(profiler, "enable"):
                profiler.enable()
            gc.callbacks.remove(self._before_collection)
            gc.callbacks.remove(self._after_collection)
            self._root = self._ignored = self._afterwards = trace.hook = None

    def _before_collection(self, phase: str, info: object) -> None:
        if threading.get_ident() == self._thread:
            self._collecting = True

    def _after_collection(self, phase: str, info: object) -> None:
        if phase == "stop" and threading.get_ident() == self._thread:
            self._collecting = False

    def _hook(self) -> Callable[[FrameType, str, Any], None]:
        """The profiling hook. Nearly all events come from inside minidl's ops, and it drops those at once."""
        on_event, quiet = self._on_event, _quiet

        def hook(frame: FrameType, event: str, argument: Any) -> None:
            if id(frame.f_code) not in quiet:
                on_event(frame, event, argument)

        return hook

    def _on_frame(self, frame: FrameType, event: str, argument: Any) -> Any:
        return self._on_line if is_users(module_of(frame)) else None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        assert self._lines is not None
        lines = self._lines[frame.f_code]
        if event == "line" and frame.f_lineno not in lines and self._ignored is None and not self._collecting:
            lines.add(frame.f_lineno)
            self._follow(frame)
        return self._on_line

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._collecting:
            return
        if self._ignored is not None:
            if frame is self._ignored and (event == "return" or argument is print):
                afterwards, self._ignored, self._afterwards = self._afterwards, None, None
                if afterwards is not None:
                    afterwards()
        elif event == "call":
            role = role_of(module_of(frame))
            if handler := _HANDLERS.get(id(frame.f_code)):
                handler(self, frame)
            elif role is not Role.LIBRARY:
                self._enter(frame, role)
            elif _is_quiet(frame):
                _quiet[id(frame.f_code)] = frame.f_code
        elif event == "c_call":
            if argument is os.urandom:
                self._draw(frame)
            elif id(argument) in FILE_SYSTEM and self._is_for_user(frame):
                self._note(frame, FILE_SYSTEM[id(argument)], PASS_IT_IN)
            elif is_users(module_of(frame)):
                self._call_builtin(frame, argument)
        elif event == "return" and is_users(module_of(frame)):
            self._follow(frame, leaving=True)  # What the frame has called may have made its chains lead elsewhere.
            if self._cached_call is not None and self._cached_call[0] is frame:
                tracing.set(self._cached_call[1])
                self._cached_call = None

    def _enter(self, frame: FrameType, role: Role) -> None:
        if role is Role.IGNORED or frame.f_code.co_name == "__del__" or _handles_signal(frame):
            self._ignored = frame
        elif role is Role.FOLLOWED:
            self._follow(frame)
            if any(frame.f_code is getattr(cache.__wrapped__, "__code__", None) for cache in self._reads.caches):
                self._compute_for_cache(frame)
        elif frame.f_back is not None and is_users(module_of(frame.f_back)):
            self._reads.source = Source(frame.f_back.f_code.co_filename, frame.f_back.f_lineno)
            self._reads.assigned |= accesses(frame.f_code).assigned
            for argument in list(frame.f_locals.values()):
                self._reads.take_whole(argument)

    def _follow(self, frame: FrameType, leaving: bool = False) -> None:
        lines = self._lines[frame.f_code] if self._lines is not None and is_users(module_of(frame)) else None
        for end, source in follow_frame(self._reads, frame, lines):
            if not leaving and is_opaque_iterator(end.__self__ if isinstance(end, MethodWrapperType) else end):
                what = f"takes items from `{self._reads.path_of(end)}`"
                self.effects.append(Effect(source, what, PASS_IT_IN, certain=False))

    def _compute_for_cache(self, frame: FrameType) -> None:
        """Let the ops of a cached function really run, since its result outlives the trace."""
        if self._cached_call is None and not holds_traced(list(frame.f_locals.values())):
            self._cached_call = frame, tracing.get()
            tracing.set(None)

    def _call_builtin(self, frame: FrameType, builtin: Any) -> None:
        if builtin is print:
            self._ignored = frame
        elif found := effect_of_builtin(builtin):
            self._note(frame, *found)

    def _callers(self, frame: FrameType | None) -> Iterator[FrameType]:
        """The frame and its callers, as far as the first of the user's."""
        while frame is not None and frame is not self._root:
            yield frame
            if is_users(module_of(frame)):
                return
            frame = frame.f_back

    def _is_for_user(self, frame: FrameType) -> bool:
        """Whether a frame is the user's, or works for one of the user's with none of minidl's in between."""
        modules = [module_of(caller) for caller in self._callers(frame)]
        return bool(modules) and is_users(modules[-1]) and not any(map(is_ours, modules))

    def _note(self, frame: FrameType, what: str, way_out: str) -> None:
        *_, users = self._callers(frame)
        self.effects.append(Effect(Source(users.f_code.co_filename, users.f_lineno), what, way_out))

    def _set_up(self, frame: FrameType) -> None:
        """A layer from outside is built or placed only once, so that is no effect of the function's."""
        layer = frame.f_locals[frame.f_code.co_varnames[0]]
        if self._reads.knows(layer):
            self._ignored, self._afterwards = frame, lambda: self._members.accept_building(layer)

    def _set_modes(self, frame: FrameType) -> None:
        self._reads.assigned |= {*frame.f_locals.get("attributes", ["_training"]), "trainable"}

    def _list_members(self, frame: FrameType) -> None:
        self._members.guard(frame.f_locals["self"])

    def _find_placement(self, frame: FrameType) -> None:
        """This depends only on where a layer's Variables are, which is guarded anyway."""
        self._ignored = frame

    def _make_variable(self, frame: FrameType) -> None:
        for caller in self._callers(frame):
            module = module_of(caller)
            keeps_state = is_ours(module) and role_of(module) is Role.FOLLOWED  # An optimiser makes its state once.
            if module == loss_scale.__name__ or (keeps_state and self._reads.knows(caller.f_locals.get("self"))):
                return
        self._note(frame, "makes a new Variable, layer or optimiser", "Make it once, outside the function.")

    def _draw(self, frame: FrameType) -> None:
        if not any(caller.f_code is Layer.parameter.__code__ for caller in self._callers(frame)):
            self._note(frame, "draws random numbers on the host", DRAW_WITH_OPS)

    def _read_environment(self, frame: FrameType) -> None:
        if frame.f_locals["self"] is os.environ and self._is_for_user(frame):
            name = frame.f_locals["key"]
            self._reads.guard(Answer(os.environ, (Mapping.get, name), f"os.environ[{name!r}]"))

    def _read_event(self, frame: FrameType) -> None:
        if self._reads.knows(event := frame.f_locals["self"]):
            self._reads.guard(Answer(event, (threading.Event.is_set,), f"{self._reads.path_of(event)}.is_set()"))

    def _use_thread(self, frame: FrameType) -> None:
        if self._is_for_user(frame):
            self._note(frame, "hands work to another thread", "Call the compiled function from each thread instead.")

    def _seed(self, frame: FrameType) -> None:
        if frame.f_locals["a"] is None:
            self._draw(frame)


# The functions, outside followed code, whose calls matter. They are known by the identity of their code.
_HANDLERS: dict[int, Callable[[Observer, FrameType], None]] = {
    id(calling.build_once.__code__): Observer._set_up,
    id(state.build_if_sized.__code__): Observer._set_up,
    id(Layer._follow_parent.__code__): Observer._set_up,
    id(Layer._set_everywhere.__code__): Observer._set_modes,
    id(Layer._set_mode.__code__): Observer._set_modes,
    id(Layer._members.__code__): Observer._list_members,
    id(Layer._placement.__code__): Observer._find_placement,
    id(Variable.__init__.__code__): Observer._make_variable,
    id(initialisation_generator.__code__): Observer._draw,
    id(random.Random.seed.__code__): Observer._seed,
    id(type(os.environ).__getitem__.__code__): Observer._read_environment,
    id(threading.Event.is_set.__code__): Observer._read_event,
    id(threading.Thread.start.__code__): Observer._use_thread,
    id(ThreadPoolExecutor.submit.__code__): Observer._use_thread,
}
# The code of minidl's that has been found never to matter, by its identity.
_quiet: dict[int, CodeType] = {}


def _is_quiet(frame: FrameType) -> bool:
    module = str(module_of(frame))
    own = is_ours(module) or module.startswith("namedtuple_")
    return own and role_of(module) is Role.LIBRARY and id(frame.f_code) not in _HANDLERS
