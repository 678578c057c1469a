"""What a function's code can read, from its bytecode: chains such as `self.config.gain` or `options["rate"]`.

Whatever is not recognised only ends a chain, and the value at the end of a chain is taken to be used whole. So an
instruction that a later Python adds makes the guards wider, never narrower.
"""

import dis
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, Literal, NamedTuple

EVERY_NAME = "*"  # Stands for an attribute whose name is computed, as in `getattr(self, name)`.

_PADDING = {"EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL", "NOT_TAKEN"}
_ATTRIBUTE_READS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"}
_ATTRIBUTE_WRITES = {"STORE_ATTR", "DELETE_ATTR"}
_WRITES = _ATTRIBUTE_WRITES | {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF", "DELETE_DEREF"}
_WRITES_BY_NAME = {"setattr", "delattr", "__setattr__", "__delattr__", "vars", "__dict__", "globals", "exec"}
_CONSTANTS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_GLOBALS = {"LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"}
_BY_NAME = {"getattr", "hasattr", "setattr", "delattr"}
_REFLECTION = _BY_NAME | {"vars", "attrgetter", "methodcaller", "__dict__", "__getattribute__", "__setattr__"}
_FORMATTED_ATTRIBUTE = re.compile(r"\.(\w+)(?=[^{}]*\})")  # `str.format` reads `gain` for "{0.gain}".


class Link(NamedTuple):
    kind: Literal["attribute", "item", "length"]
    key: Any = None


class Chain(NamedTuple):
    """A variable, and the attributes and items that are taken from it one after another."""

    scope: Literal["local", "global", "module"]
    name: str
    links: tuple[Link, ...]
    line: int
    assigns: bool  # Whether its last link is assigned to or deleted.


class Accesses(NamedTuple):
    chains: tuple[Chain, ...]
    # Attributes of objects that no chain names, such as a call's result. Each has a line, and says whether the
    # attribute may be absent.
    loose: dict[str, tuple[int, bool]]
    assigned: frozenset[str]  # The attributes, globals and closure variables that it may assign to or delete.
    catches: bool  # Whether it has a `try` statement, or suppresses errors.


class _Instruction(NamedTuple):
    name: str
    value: Any
    line: int
    joins: bool  # Whether a jump leads here, so that the instruction before may not have run.


def _instructions(code: CodeType) -> Iterator[_Instruction]:
    """The instructions that matter, with one name for each thing that Python's versions spell differently."""
    line, joins = code.co_firstlineno, False
    for each in dis.get_instructions(code):
        line, joins = (each.positions and each.positions.lineno) or line, joins or each.is_jump_target
        if each.opname in _PADDING:
            continue
        parts = [(each.opname, each.argval)]
        if "_FAST" in each.opname and isinstance(each.argval, tuple):  # Two instructions in one.
            first, second = each.argval
            parts = [(each.opname, first), ("LOAD_FAST" if "_LOAD_" in each.opname else "STORE_FAST", second)]
        elif each.opname == "BINARY_OP" and each.argrepr == "[]":
            parts = [("BINARY_SUBSCR", None)]
        for name, value in parts:
            yield _Instruction(name, value, line, joins)
            joins = False


def _is_local(instruction: _Instruction, verb: str) -> bool:
    return instruction.name.startswith((f"{verb}_FAST", f"{verb}_DEREF"))


def _begins_with(instructions: Sequence[_Instruction], *names: set[str]) -> bool:
    pairs = list(zip(instructions, names, strict=False))
    return len(pairs) == len(names) and all(each.name in allowed and not each.joins for each, allowed in pairs)


def _links(instructions: Sequence[_Instruction], position: int) -> tuple[list[Link], int, bool]:
    """The links that start at a position, the position after them, and whether the last one is assigned to."""
    links = []
    while True:
        ahead = instructions[position : position + 2]
        if _begins_with(ahead, {"LOAD_ATTR", "LOAD_METHOD"} | _ATTRIBUTE_WRITES):
            links.append(Link("attribute", EVERY_NAME if ahead[0].value == "__dict__" else ahead[0].value))
            position += 1
            if ahead[0].name in _ATTRIBUTE_WRITES:
                return links, position, True
        elif _begins_with(ahead, _CONSTANTS, {"BINARY_SUBSCR"}) and isinstance(ahead[0].value, str | int):
            links.append(Link("item", ahead[0].value))
            position += 2
        else:
            return links, position, False


def _builtin_link(function: str, ahead: Sequence[_Instruction]) -> Link | None:
    """What a builtin reads of its first argument, if only constants and variables stand between that and the call."""
    others = list(itertools.takewhile(lambda each: each.name in _CONSTANTS or _is_local(each, "LOAD"), ahead))
    rest = ahead[len(others) :]
    if not _begins_with(rest, {"CALL"}) or rest[0].value != len(others) + 1:
        return None
    if function == "len":
        return Link("length")
    if function in _BY_NAME and others and others[0].name in _CONSTANTS:
        return Link("attribute", others[0].value)
    return Link("attribute", EVERY_NAME) if function in _BY_NAME or function == "vars" else None


@functools.lru_cache(maxsize=4096)
def accesses(code: CodeType) -> Accesses:
    """Every access in the code, on any of its branches."""
    instructions = list(_instructions(code))
    reassigned = {each.value for each in instructions if _is_local(each, "STORE") or _is_local(each, "DELETE")}
    forgiving = "AttributeError" in code.co_names
    chains: list[Chain] = []
    loose: dict[str, tuple[int, bool]] = {}

    def loosen(name: str, line: int, optional: bool) -> None:
        if optional or name not in loose:
            loose[EVERY_NAME if name in _REFLECTION else name] = line, optional or forgiving

    position, builtin = 0, ""  # `builtin` is the global just before, which may be about to be called.
    while position < len(instructions):
        each, position = instructions[position], position + 1
        called, builtin = builtin, ""
        is_local, link = _is_local(each, "LOAD"), None
        if is_local or each.name in _GLOBALS:
            assigns = each.name.startswith(("STORE", "DELETE"))
            links: list[Link] = []
            if not assigns:
                links, position, assigns = _links(instructions, position)
            if (
                not assigns
                and not each.joins
                and (link := _builtin_link(called, instructions[position : position + 3]))
            ):
                links.append(link)
            if any(later.kind == "attribute" and later.key in _REFLECTION for later in links):
                loosen(EVERY_NAME, each.line, False)
            if is_local and each.value in reassigned:  # What it holds on entry may not be what it holds here.
                for later in links:
                    if later.kind == "attribute":
                        loosen(later.key, each.line, assigns or later is link)
                links = []
            chains.append(Chain("local" if is_local else "global", each.value, tuple(links), each.line, assigns))
            builtin = "" if is_local or links else each.value
        elif each.name == "IMPORT_NAME":
            chains.append(Chain("module", each.value, (), each.line, False))
        elif each.name in _ATTRIBUTE_READS | _ATTRIBUTE_WRITES:
            loosen(each.value, each.line, each.name in _ATTRIBUTE_WRITES)
        elif each.name == "MATCH_CLASS":
            loosen(EVERY_NAME, each.line, False)
        elif each.name in _CONSTANTS and type(each.value) is str and "format" in code.co_names:
            for name in _FORMATTED_ATTRIBUTE.findall(each.value):
                loosen(name, each.line, False)
        if called in _REFLECTION and link is None:
            loosen(EVERY_NAME, each.line, False)
    assigned = {each.value for each in instructions if each.name in _WRITES}
    if not _WRITES_BY_NAME.isdisjoint(code.co_names):
        assigned.add(EVERY_NAME)
    # A `with` block begins its handler in the same way, but goes on to call `__exit__`.
    handlers = [second.name for first, second in itertools.pairwise(instructions) if first.name == "PUSH_EXC_INFO"]
    catches = any(name != "WITH_EXCEPT_START" for name in handlers) or "suppress" in code.co_names
    return Accesses(tuple(chains), loose, frozenset(assigned), catches)
