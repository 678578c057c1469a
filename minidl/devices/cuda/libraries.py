"""Loading NVIDIA's libraries from the wheels of the `cuda` or `cuda12` extra, and saying which one is broken."""

import ctypes
import importlib
import importlib.metadata
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from minidl.support.errors import LibraryError, MinidlError

# Kernels whose arguments take more than 4 KiB need CUDA 12.1. The first long-lived driver after that is 12.2's.
OLDEST_CUDA, OLDEST_DRIVER = 12020, 535
_EXTRAS = {12: "cuda12", 13: "cuda"}  # by the major version of CUDA
_PARTS_OF_CUDNN = ("graph", "heuristic", "engines_*")
_CUPY_BUILDS = ("cupy-cuda12x", "cupy-cuda13x")


def install_advice(driver_version: int | None = None) -> str:
    """The end of a sentence that says how to install the extra for a driver, whose version is such as 12040."""
    if driver_version is None:
        return "install minidl's `cuda` extra, or `cuda12` before driver 580: pip install '.[cuda]' in a checkout."
    extra = _EXTRAS[12 if driver_version < 13000 else 13]
    return f"install minidl's `{extra}` extra: pip install '.[{extra}]' in a checkout."


def failure(message: str) -> LibraryError:
    """The error for a GPU that is there but does not work."""
    return LibraryError(f"{message} To go without the GPU, name the device 'cpu'.")


def broken(library: str, error: BaseException) -> LibraryError:
    """The error for a library that failed in a way that no input explains."""
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return failure(
        f"{library} does not work ({reason:.400}). Install minidl's `cuda` or `cuda12` extra into a new environment."
    )


@contextmanager
def blamed(library: str) -> Iterator[None]:
    """Turn whatever a library raises as it starts into an error that names it."""
    try:
        yield
    except MinidlError:
        raise
    except Exception as error:
        raise broken(library, error) from error


def shared_library(name: str) -> tuple[ctypes.CDLL, str]:
    """One of NVIDIA's libraries, and its path. A copy that is loaded already comes first, and then a wheel's."""
    with blamed(f"lib{name}"):
        path = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib(name).abs_path
        return ctypes.CDLL(path), path


def load(driver_version: int) -> None:
    """Load all that planning and compiling need, and check that the driver can run it. This needs no GPU."""
    if driver_version < OLDEST_CUDA:
        raise failure(
            f"the NVIDIA driver supports CUDA {_dotted(driver_version)}, but minidl needs {_dotted(OLDEST_CUDA)}. "
            f"Install driver {OLDEST_DRIVER} or newer."
        )
    _refuse_both_extras(driver_version)
    runtime, runtime_path = shared_library("cudart")
    # cuDNN's frontend opens the runtime by name. It would miss a wheel's, or take a system's of another version.
    os.environ.setdefault("CUDNN_FRONTEND_CUDART_LIB_NAME", runtime_path)
    (compiler, compiler_path), (cudnn, cudnn_path) = shared_library("nvrtc"), shared_library("cudnn")
    _load_parts_of_cudnn(Path(cudnn_path))
    number, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    compiler.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    runtime.cudaRuntimeGetVersion(ctypes.byref(number))
    built_for = {runtime_path: number.value // 1000, compiler_path: major.value}
    built_for[cudnn_path] = cudnn.cudnnGetCudartVersion() // 1000
    for path, needed in built_for.items():
        if needed > driver_version // 1000:
            raise failure(
                f"{path} is for CUDA {needed}, but the NVIDIA driver supports {_dotted(driver_version)}. Update the "
                f"driver or, in a new environment, {install_advice(driver_version)}"
            )
    with blamed("CuPy"):
        importlib.import_module("cupy")
    _import_frontend()


def _load_parts_of_cudnn(main: Path) -> None:
    """Load cuDNN's parts from beside its main library.

    Left to itself it looks for them by name, so it mixes in those of any other version on LD_LIBRARY_PATH, and it ends
    the process if the first is missing.
    """
    graph, heuristic, engines = (main.name.replace("cudnn", f"cudnn_{part}") for part in _PARTS_OF_CUDNN)
    with blamed("cuDNN"):
        for path in (main.with_name(graph), main.with_name(heuristic), *sorted(main.parent.glob(engines))):
            ctypes.CDLL(str(path))


def _import_frontend() -> None:
    """Import cuDNN's frontend out of sight of LD_LIBRARY_PATH, where it would prefer a cuDNN to the one loaded."""
    hidden = os.environ.pop("LD_LIBRARY_PATH", None)
    try:
        with blamed("cuDNN's frontend"):
            importlib.import_module("cudnn")
    finally:
        if hidden is not None:
            os.environ["LD_LIBRARY_PATH"] = hidden


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _refuse_both_extras(driver_version: int) -> None:
    """Raise if both extras are installed. Their packages have the same files, so each damages the other."""
    if all(any(importlib.metadata.distributions(name=name)) for name in _CUPY_BUILDS):
        raise failure(
            f"both the `cuda` and the `cuda12` extra are installed ({' and '.join(_CUPY_BUILDS)}), and they overwrite "
            f"each other's files. In a new environment, {install_advice(driver_version)}"
        )
