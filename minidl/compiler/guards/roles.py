"""Which modules' code is followed while a function is traced."""

import enum
import functools
import sys
import sysconfig
from pathlib import Path
from types import FrameType

from minidl.support.callers import PACKAGE_FOLDER


class Role(enum.Enum):
    FOLLOWED = enum.auto()  # What its code reads is guarded: the user's, and that of layers and optimisers.
    LIBRARY = enum.auto()  # It depends on nothing but its arguments, and may call code that is followed.
    GENERIC = enum.auto()  # A library that may read any attribute of an object that it is given.
    IGNORED = enum.auto()  # Neither it nor what it calls has a bearing on the graph.


_MACHINERY_OF_LAYERS = ("backward", "base", "calling", "dry_run", "layer", "state")
_ROLES = {
    **dict.fromkeys(["numpy", "ml_dtypes", "optree", "torch"], Role.LIBRARY),
    **dict.fromkeys(["minidl.support", "minidl.ir", "minidl.core", "minidl.ops"], Role.LIBRARY),
    **dict.fromkeys(["minidl.codegen", "minidl.compiler", "minidl.onnx"], Role.LIBRARY),
    **dict.fromkeys([f"minidl.layers.{name}" for name in _MACHINERY_OF_LAYERS], Role.LIBRARY),
    **dict.fromkeys(["minidl.devices", "minidl.tuning", "minidl.core.device", "minidl.core.status"], Role.IGNORED),
    **dict.fromkeys(["minidl.distributed.world", "minidl.distributed.solvers"], Role.IGNORED),
    **dict.fromkeys(["debugpy", "pydevd", "_pydevd_bundle", "ipdb"], Role.IGNORED),
    "tqdm": Role.GENERIC,
    "minidl.layers.unregistered": Role.IGNORED,
    "minidl.onnx.importer.layer": Role.FOLLOWED,
}
_STANDARD_ROLES = {
    **dict.fromkeys(["importlib", "_frozen_importlib", "logging", "warnings", "_py_warnings"], Role.IGNORED),
    **dict.fromkeys(["bdb", "linecache", "pdb", "traceback"], Role.IGNORED),
    **dict.fromkeys(["collections", "_collections_abc", "configparser", "copy", "dataclasses", "json"], Role.GENERIC),
    **dict.fromkeys(["multiprocessing", "os", "pickle", "queue", "string", "weakref"], Role.GENERIC),
}


def _is_standard(package: str) -> bool:
    """A file of the user's may have the name of a standard module, so its folder decides."""
    file = getattr(sys.modules.get(package), "__file__", None)
    return package in sys.stdlib_module_names and (file is None or file.startswith(sysconfig.get_path("stdlib")))


@functools.cache
def role_of(module: str | None) -> Role:
    """The role of the module with this name, which is that of its package unless it has its own."""
    name = str(module)
    package = name.partition(".")[0]
    if name.startswith("namedtuple_"):  # The methods that `collections` writes for a named tuple.
        return Role.LIBRARY
    if _is_standard(package):
        return _STANDARD_ROLES.get(package, Role.LIBRARY)
    while name and name not in _ROLES:
        name = name.rpartition(".")[0]
    return _ROLES.get(name, Role.FOLLOWED)


def is_ours(module: str | None) -> bool:
    """Whether a module is minidl's, whose globals and classes are taken never to change."""
    return str(module).partition(".")[0] == "minidl"


def is_users(module: str | None) -> bool:
    """Whether a module is followed and is not minidl's. That includes the installed packages that have no role."""
    return role_of(module) is Role.FOLLOWED and not is_ours(module)


def is_followed(function: object) -> bool:
    return role_of(getattr(function, "__module__", None)) is Role.FOLLOWED


def module_of(frame: FrameType) -> str | None:
    return frame.f_globals.get("__name__")


def users_bases(kind: type) -> list[type]:
    """Those of a class and its bases that the user's code, or a package that is followed, defines."""
    return [base for base in kind.__mro__ if is_users(base.__module__)]


@functools.cache
def is_installed(file: str | None) -> bool:
    """Whether a file belongs to an installed package other than minidl."""
    file = file or ""
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts) and not file.startswith(PACKAGE_FOLDER)
