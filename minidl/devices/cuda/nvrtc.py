"""NVIDIA's Target, and its compiler NVRTC, which needs no GPU."""

from importlib import resources
from typing import Any

from cuda.bindings import nvrtc

from minidl.devices.cuda.libraries import broken, failure
from minidl.devices.gpu.sources import headers
from minidl.devices.gpu.target import Target
from minidl.support.errors import DeviceError

# A multiprocessor's shared memory, where that is not 100 KiB. Turing cannot fetch into it in the background.
SHARED_KIB = {"sm_75": 0, "sm_80": 164, "sm_87": 164, "sm_90": 228, "sm_100": 228, "sm_103": 228, "sm_110": 228}


def nvidia_target(architecture: str, multiprocessors: int) -> Target:
    """Return the Target of an NVIDIA GPU. Most limits are the same for every architecture that minidl takes."""
    return Target(
        architecture,
        multiprocessors,
        warp_width=32,
        block_threads=1024,
        shared_bytes=48 * 2**10,
        registers=2**16,
        argument_bytes=32764,
        intrinsics=(resources.files("minidl.devices.cuda") / "intrinsics.cuh").read_text(encoding="utf-8"),
        product_bytes=SHARED_KIB.get(architecture, 100) * 2**10,
    )


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise broken("NVRTC", RuntimeError(result[0].name))
    return result[1] if len(result) == 2 else result[1:]


class Nvrtc:
    """The Compiler for one of NVIDIA's targets. Making it is an error if the GPU is newer than NVRTC."""

    name = "cuda"

    def __init__(self, target: Target) -> None:
        self.target, self.version = target, ".".join(map(str, _checked(nvrtc.nvrtcVersion())))
        if int(target.architecture.removeprefix("sm_")) not in _checked(nvrtc.nvrtcGetSupportedArchs()):
            raise failure(
                f"NVRTC {self.version} cannot compile for this GPU's {target.architecture}. Upgrade `cuda-toolkit`."
            )

    def compile(self, source: str) -> bytes:
        architecture, included = self.target.architecture, headers(self.target)
        names, texts = [name.encode() for name in included], [text.encode() for text in included.values()]
        program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(names), texts, names))
        own = "a" * (architecture == "sm_90")  # This allows the instructions that only Hopper has.
        options = [
            f"--gpu-architecture={architecture}{own}".encode(),
            b"--std=c++17",
            b"--disable-warnings",
            b"--minimal",
        ]
        try:
            result = nvrtc.nvrtcCompileProgram(program, len(options), options)
            if result[0] == nvrtc.nvrtcResult.NVRTC_ERROR_COMPILATION:
                log = b" " * _checked(nvrtc.nvrtcGetProgramLogSize(program))
                nvrtc.nvrtcGetProgramLog(program, log)
                raise DeviceError(
                    f"NVRTC {self.version} could not compile a kernel for {architecture}:\n{log.decode()}"
                )
            _checked(result)
            cubin = b" " * _checked(nvrtc.nvrtcGetCUBINSize(program))
            _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
            return bytes(cubin)
        finally:
            nvrtc.nvrtcDestroyProgram(program)
