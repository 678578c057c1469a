"""Loading ROCm's libraries from where AMD's bindings find theirs, and saying which one is missing or broken."""

import ctypes
import importlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

from minidl.support.errors import LibraryError, UnusedGpuError


def failure(message: str) -> LibraryError:
    """The error for a GPU that is there but does not work."""
    return LibraryError(f"{message} To go without the GPU, name the device 'cpu'.")


def broken(library: str, error: BaseException) -> LibraryError:
    """The error for a library that failed in a way that no input explains."""
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return failure(f"{library} does not work ({reason:.400}). Check the installation of ROCm, and ROCM_PATH.")


def _path(name: str) -> str:
    """Return a library's path or, if ROCm's folders lack it, the bare name for the system's loader."""
    return os.fsdecode(importlib.import_module("rocm.bindings.util.paths").get_library_path(name))


def is_installed(name: str) -> bool:
    return os.path.isabs(_path(name))


def load(name: str, signatures: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    """Return the functions of a library by their names, given the types of their arguments. Each returns a status."""
    try:
        library = ctypes.CDLL(_path(name))
        return {
            function: ctypes.CFUNCTYPE(ctypes.c_int, *types)((function, library))
            for function, types in signatures.items()
        }
    except (OSError, AttributeError) as error:
        if isinstance(error, OSError) and not is_installed(name):
            raise UnusedGpuError(f"an AMD GPU needs ROCm's lib{name}, which was not found ({error}).") from None
        raise broken(f"lib{name}", error) from error
