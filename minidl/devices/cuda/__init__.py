"""The CUDA device. This module finds out whether there is one, and loads the GPU packages only if so."""

import importlib
import importlib.util
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

from minidl.core.device import Device
from minidl.devices.cuda import libraries
from minidl.support.errors import UnavailableError, UnusedGpuError

OLDEST_ARCHITECTURE = (7, 5)
_PACKAGES = {"cupy": "CuPy", "cudnn": "cuDNN's frontend"}  # by their modules
_NO_GPU = ("CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_STUB_LIBRARY")


def _started_driver() -> ModuleType:
    """The driver's bindings, once the driver has started."""
    with libraries.blamed("cuda-bindings"):
        try:
            driver = importlib.import_module("cuda.bindings.driver")
        except ModuleNotFoundError as error:
            if error.name not in ("cuda", "cuda.bindings"):
                raise
            raise UnavailableError(
                f"the GPU packages are not installed. With an NVIDIA GPU, {libraries.install_advice()}"
            ) from None
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError):  # The bindings raise these when there is no driver library to load.
        raise UnavailableError(
            f"no NVIDIA driver was found. A GPU needs driver {libraries.OLDEST_DRIVER} or newer."
        ) from None
    if status.name in _NO_GPU:
        raise UnavailableError(
            f"the NVIDIA driver found no GPU ({status.name}). Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    if status:
        message = f"the NVIDIA driver does not start ({status.name}). Check nvidia-smi."
        # PyTorch brings the bindings too, so they alone do not show that minidl was meant to use a GPU.
        raise UnavailableError(message) if _missing_packages() else libraries.failure(message)
    return driver


def _missing_packages() -> list[str]:
    return [package for module, package in _PACKAGES.items() if importlib.util.find_spec(module) is None]


def count() -> int:
    """How many GPUs the driver has. If none, a DeviceError says why."""
    return int(_started_driver().cuDeviceGetCount()[1])


def open_device(index: int) -> Device:
    """Return a GPU. An UnavailableError means that there is none to use, and any other error that it fails."""
    if index >= (found := count()):
        raise UnavailableError(f"there is no cuda:{index}. GPUs count from 0, and this machine has {found}.")
    driver = _started_driver()
    gpu, version, attributes = driver.cuDeviceGet(index)[1], driver.cuDriverGetVersion()[1], driver.CUdevice_attribute
    major = driver.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, gpu)[1]
    minor = driver.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, gpu)[1]
    if (major, minor) < OLDEST_ARCHITECTURE:
        raise UnusedGpuError(f"cuda:{index} has compute capability {major}.{minor}, but minidl needs 7.5 or more.")
    if missing := _missing_packages():
        raise UnusedGpuError(f"cuda:{index} needs {' and '.join(missing)}, so {libraries.install_advice(version)}")
    with ThreadPoolExecutor(1) as pool:  # The driver takes as long to make its context as the packages to load.
        pool.submit(driver.cuDevicePrimaryCtxRetain, gpu)
        libraries.load(version)
        module = importlib.import_module("minidl.devices.cuda.device")
    device: Device = module.CudaDevice(index, (major, minor))
    return device
