"""Following the chains in a frame's code, such as `self.config.gain`, through the objects that its variables hold."""

import inspect
import sys
from collections.abc import Container
from types import FrameType
from typing import Any

import numpy as np

from minidl.compiler.guards.bytecode import EVERY_NAME, Chain, Link, accesses
from minidl.compiler.guards.introspection import has_attributes
from minidl.compiler.guards.locations import ABSENT, PLAIN, Answer, Entry, Item, Source
from minidl.compiler.guards.reads import COMPUTED, Reads
from minidl.compiler.guards.roles import is_ours, module_of
from minidl.core.tensor import Tensor


def follow_frame(reads: Reads, frame: FrameType, lines: Container[int] | None = None) -> list[tuple[Any, Source]]:
    """Guard what a frame's code, or only some `lines` of it, can read from its variables as they are now.

    Return the known objects at the ends of its chains, each with its line.
    """
    code, variables, ours = frame.f_code, frame.f_locals, is_ours(module_of(frame))
    found, ends = accesses(code), []
    reads.assigned |= found.assigned
    reads.catches_errors |= found.catches and not ours
    if code.co_flags & inspect.CO_VARARGS:  # An object can come in by way of a method, without having escaped.
        extra = variables.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        for thing in extra if type(extra) is tuple else ():
            reads.escape(thing)
    for chain in found.chains:
        if (lines is None or chain.line in lines) and (chain.scope == "local" or not ours):
            reads.source = Source(code.co_filename, chain.line)
            start = variables.get(chain.name, ABSENT) if chain.scope == "local" else _global(reads, frame, chain)
            ends.append((_follow(reads, start, chain), reads.source))
    for name, (line, may_be_absent) in found.loose.items():
        reads.source = Source(code.co_filename, line)
        reads.loosen(name, may_be_absent)
    reads.finish()
    return [(end, source) for end, source in ends if reads.knows(end)]


def _global(reads: Reads, frame: FrameType, chain: Chain) -> Any:
    """Guard the global, or the import, with which a chain begins. Return the object from which its links go on."""
    if chain.scope == "module":
        relative = f"{frame.f_globals.get('__package__')}.{chain.name}".rstrip(".")
        for name in (chain.name, chain.name.partition(".")[0], relative):
            reads.escape(sys.modules.get(name), name)
        return None
    if chain.name in ("globals", "eval", "exec"):
        reads.meet(frame.f_globals, "globals()")
        return frame.f_globals
    return reads.guard(Entry(frame.f_globals, chain.name, chain.name), chain.assigns and not chain.links)


def _follow(reads: Reads, thing: Any, chain: Chain) -> Any:
    """Guard each link of a chain, and return the object at which it ends."""
    for number, link in enumerate(chain.links):
        assigns, is_known = chain.assigns and number == len(chain.links) - 1, reads.knows(thing)
        after = _follow_link(reads, thing, link, assigns) if is_known else COMPUTED
        if after is COMPUTED:  # The remaining links may be taken from any object that has escaped.
            if type(thing) not in PLAIN and not isinstance(thing, Tensor):
                for later in chain.links[number + 1 if is_known else number :]:
                    if later.kind == "attribute":
                        reads.loosen(later.key, may_be_absent=chain.assigns)
            return thing
        if assigns:
            return None
        thing = after
    reads.escape(thing)
    return thing


def _follow_link(reads: Reads, thing: Any, link: Link, assigns: bool) -> Any:
    """Guard one link from a known object, and return what it leads to, or else `COMPUTED`."""
    path = reads.path_of(thing)
    if isinstance(thing, np.ndarray) and (link.kind == "length" or link.key in ("shape", "ndim", "dtype", "size")):
        reads.guard(Answer(thing, (_shape_and_dtype,), f"{path}.shape"))
        return None
    if link.kind == "length" and type(thing) in (list, dict, set, tuple):
        return reads.guard(Answer(thing, (len,), f"len({path})"))
    if link.kind == "item" and type(thing) is dict:
        return reads.guard(Entry(thing, link.key, f"{path}[{link.key!r}]"))
    if link.kind == "item" and type(thing) is list and isinstance(link.key, int):
        return reads.guard(Item(thing, link.key, f"{path}[{link.key}]"))
    if link.kind != "attribute" or not has_attributes(thing):
        reads.escape(thing)
        return COMPUTED
    if link.key != EVERY_NAME:
        return reads.attribute(thing, link.key, assigns)
    for value in reads.every_attribute(thing):
        reads.escape(value)
    return COMPUTED


def _shape_and_dtype(array: Any) -> tuple[Any, ...]:
    return array.shape, array.dtype
