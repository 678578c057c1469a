"""The CUDA device. This module finds out whether there is one, and loads the GPU packages only if so."""

import importlib
import importlib.util
from concurrent.futures import ThreadPoolExecutor

from minidl.core.device import Device
from minidl.core.errors import DeviceError

_INSTALL = "Install minidl with its `cuda` extra: pip install '.[cuda]' in a checkout."
_PACKAGES = {"cupy": "cupy-cuda13x", "cudnn": "nvidia-cudnn-frontend"}


def count() -> int:
    """How many GPUs the driver has. If none, a DeviceError says why."""
    try:
        driver = importlib.import_module("cuda.bindings.driver")
    except ImportError:
        raise DeviceError(f"the GPU packages are not installed. {_INSTALL} It needs an NVIDIA GPU.") from None
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError):
        raise DeviceError(
            "no NVIDIA driver was found. A GPU needs driver 580 or newer, and then the `cuda` extra."
        ) from None
    if status:
        raise DeviceError(
            f"the NVIDIA driver found no usable GPU ({status.name}). Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    version = driver.cuDriverGetVersion()[1]
    if version < 13000:
        raise DeviceError(
            f"the NVIDIA driver supports CUDA {version // 1000}, but 13 is needed. Install driver 580 or newer."
        )
    return int(driver.cuDeviceGetCount()[1])


def open_device(index: int) -> Device:
    if index >= (found := count()):
        raise DeviceError(f"there is no cuda:{index}. GPUs count from 0, and this machine has {found}.")
    if missing := [package for module, package in _PACKAGES.items() if importlib.util.find_spec(module) is None]:
        raise DeviceError(f"there is a GPU, but {' and '.join(missing)} must be installed to use it. {_INSTALL}")
    try:
        with ThreadPoolExecutor(1) as pool:  # the driver takes as long to make its context as the packages to load
            driver = importlib.import_module("cuda.bindings.driver")
            pool.submit(driver.cuDevicePrimaryCtxRetain, driver.cuDeviceGet(index)[1])
            for library in ("nvrtc", "cudnn"):
                importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib(library)
            module = importlib.import_module("minidl.devices.cuda.device")
        device: Device = module.CudaDevice(index)
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise DeviceError(f"there is a GPU, but its libraries do not load ({reason}). {_INSTALL}") from error
    return device
