"""AMD's Target, and its compiler hiprtc, which needs no GPU."""

from importlib import resources
from typing import Any

from rocm.bindings import hiprtc

from minidl.devices.gpu.sources import headers
from minidl.devices.gpu.target import Target
from minidl.devices.hip.libraries import broken
from minidl.support.errors import DeviceError

# The kernels are written in CUDA's dialect, and these options make Clang as lenient as NVRTC is.
OPTIONS = (
    "-std=c++17",
    "-w",
    "-Wno-c++11-narrowing",
    "-fno-strict-aliasing",  # Elements are loaded as words, and shared memory is used for several types in turn.
    "-fwrapv",
    "-fno-strict-float-cast-overflow",
)


def amd_target(architecture: str, compute_units: int) -> Target:
    """Return the Target of an AMD GPU, such as "gfx90a:sramecc+:xnack-". Its name tells the width of a wavefront."""
    return Target(
        architecture,
        compute_units,
        warp_width=64 if architecture.startswith("gfx9") else 32,
        block_threads=1024,
        shared_bytes=64 * 2**10,
        registers=2**16,
        argument_bytes=4096,
        intrinsics=(resources.files("minidl.devices.hip") / "intrinsics.cuh").read_text(encoding="utf-8"),
    )


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise broken("hiprtc", RuntimeError(result[0].name))
    return result[-1]


class Hiprtc:
    """The Compiler for one of AMD's targets. `version` is HIP's, as hiprtc reports the same one in every release."""

    name = "hip"

    def __init__(self, target: Target, version: str) -> None:
        self.target, self.version = target, " ".join([version, *OPTIONS])
        try:
            _checked(hiprtc.hiprtcVersion())
        except RuntimeError as error:
            raise broken("hiprtc", error) from error

    def compile(self, source: str) -> bytes:
        architecture, included = self.target.architecture, headers(self.target)
        names, texts = [name.encode() for name in included], [text.encode() for text in included.values()]
        program = _checked(hiprtc.hiprtcCreateProgram(source.encode(), b"kernel.hip", len(names), texts, names))
        options = [option.encode() for option in (f"--offload-arch={architecture}", *OPTIONS)]
        try:
            if hiprtc.hiprtcCompileProgram(program, len(options), options)[0]:
                log = bytearray(_checked(hiprtc.hiprtcGetProgramLogSize(program)) + 1)
                hiprtc.hiprtcGetProgramLog(program, log)
                said = log.decode(errors="replace").rstrip("\0")
                raise DeviceError(f"hiprtc could not compile a kernel for {architecture}:\n{said}")
            code = bytearray(_checked(hiprtc.hiprtcGetCodeSize(program)))
            _checked(hiprtc.hiprtcGetCode(program, code))
            return bytes(code)
        finally:
            hiprtc.hiprtcDestroyProgram(program.createRef())
