"""The HIP device, for AMD's GPUs. This module finds out whether there is one, and loads ROCm only if so.

None of this package has run on an AMD GPU, so `md.device` opens it through `minidl/acceptance.py`, which checks it.
"""

import importlib
from types import ModuleType

from minidl.core.device import Device
from minidl.devices.hip import libraries
from minidl.support.errors import UnavailableError, UnusedGpuError

# Those that ROCm's libraries are built for. On any other, rocBLAS ends the process.
ARCHITECTURES = ("gfx908", "gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1101", "gfx1102")
ARCHITECTURES_SINCE_6_4 = ("gfx1150", "gfx1151", "gfx1200", "gfx1201")
OLDEST_HIP = (6, 3)


def _bindings() -> ModuleType:
    try:
        return importlib.import_module("rocm.bindings.hip")
    except ImportError as error:
        if error.name not in ("rocm", "rocm.bindings", "rocm.bindings.hip"):
            raise libraries.broken("hip-python", error) from error
        raise UnavailableError(
            "AMD's bindings are not installed. With an AMD GPU, install ROCm and minidl's `hip` extra: "
            "pip install '.[hip]' in a checkout."
        ) from None


def count() -> int:
    """How many GPUs the runtime has. If none, a DeviceError says why."""
    hip = _bindings()
    try:
        status, found = hip.hipGetDeviceCount()
    except RuntimeError as error:  # The bindings raise this when they cannot load the runtime.
        if libraries.is_installed("amdhip64"):
            raise libraries.broken("the HIP runtime", error) from error
        raise UnavailableError("ROCm was not found. Install it, and set ROCM_PATH if it is not in /opt/rocm.") from None
    if status.name == "hipErrorNoDevice" or not (status or found):
        raise UnavailableError(
            "the HIP runtime found no AMD GPU (hipErrorNoDevice). Check rocminfo, HIP_VISIBLE_DEVICES, and that this "
            "user may open /dev/kfd."
        )
    if status:
        raise libraries.failure(f"the HIP runtime does not start ({status.name}). Check rocminfo.")
    return int(found)


def open_device(index: int) -> Device:
    """Return a GPU, unchecked. An UnavailableError means that there is none to use, and any other that it fails."""
    if index >= (found := count()):
        raise UnavailableError(f"there is no hip:{index}. GPUs count from 0, and this machine has {found}.")
    runtime = importlib.import_module("minidl.devices.hip.runtime")
    version, architecture = runtime.hip_version(), runtime.architecture_of(index).partition(":")[0]
    if version < OLDEST_HIP:
        raise libraries.failure(f"this is HIP {version[0]}.{version[1]}, but minidl needs ROCm 6.3 or newer.")
    known = ARCHITECTURES + (ARCHITECTURES_SINCE_6_4 if version >= (6, 4) else ())
    if architecture not in known:
        raise UnusedGpuError(f"hip:{index} is a {architecture}, but with this ROCm minidl takes {', '.join(known)}.")
    device: Device = importlib.import_module("minidl.devices.hip.device").HipDevice(index)
    return device
