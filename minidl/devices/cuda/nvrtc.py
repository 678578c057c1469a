"""Compiling kernels with NVRTC, which needs no GPU, and keeping the results on disk."""

import functools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cuda.bindings import nvrtc

from minidl.devices.cuda.libraries import broken, failure
from minidl.devices.gpu.generate import kernel_files
from minidl.support.errors import DeviceError
from minidl.support.files import cached_kernel


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise broken("NVRTC", RuntimeError(result[0].name))
    return result[1] if len(result) == 2 else result[1:]


@functools.cache
def version() -> str:
    return ".".join(map(str, _checked(nvrtc.nvrtcVersion())))


def require_support(architecture: str) -> None:
    """Raise if the GPU is newer than the compiler."""
    if int(architecture.removeprefix("sm_")) not in _checked(nvrtc.nvrtcGetSupportedArchs()):
        raise failure(f"NVRTC {version()} cannot compile for this GPU's {architecture}. Upgrade `cuda-toolkit`.")


def _headers() -> dict[bytes, bytes]:
    return {name.encode(): text.encode() for name, text in kernel_files().items() if name.endswith(".cuh")}


def compile_cubin(source: str, architecture: str) -> bytes:
    headers = _headers()
    program = _checked(
        nvrtc.nvrtcCreateProgram(source.encode(), b"nest.cu", len(headers), [*headers.values()], [*headers])
    )
    try:
        options = [f"--gpu-architecture={architecture}".encode(), b"--std=c++17", b"--disable-warnings", b"--minimal"]
        result = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if result[0] == nvrtc.nvrtcResult.NVRTC_ERROR_COMPILATION:
            log = b" " * _checked(nvrtc.nvrtcGetProgramLogSize(program))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise DeviceError(f"NVRTC {version()} could not compile a kernel for {architecture}:\n{log.decode()}")
        _checked(result)
        cubin = b" " * _checked(nvrtc.nvrtcGetCUBINSize(program))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_cubin(source: str, architecture: str) -> bytes:
    identity = b"\0".join([f"{version()} {architecture} {source}".encode(), *_headers().values()])
    return cached_kernel("cuda", identity, lambda: compile_cubin(source, architecture))


def cached_cubins(sources: Sequence[str], architecture: str) -> list[bytes]:
    """NVRTC releases the interpreter's lock, so threads compile in parallel."""
    if len(sources) < 2:
        return [cached_cubin(source, architecture) for source in sources]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(functools.partial(cached_cubin, architecture=architecture), sources))
