"""What `md.device()` does on machines whose driver, GPU or packages are missing, old or broken."""

import importlib.metadata
import sys
import types

import pytest

import minidl as md
from minidl.cli import main
from minidl.core import device as devices
from minidl.devices import cuda
from minidl.devices.cuda import libraries
from minidl.devices.cuda.cudnn_errors import decline_reason
from minidl.support import files
from minidl.support.errors import DeviceMemoryError, LibraryError

driver = pytest.importorskip("cuda.bindings.driver")
pathfinder = pytest.importorskip("cuda.pathfinder")


@pytest.fixture
def machine(monkeypatch):
    """A machine with one GPU, whose properties a test may change. No library of NVIDIA's loads on it."""
    state = types.SimpleNamespace(start="CUDA_SUCCESS", version=13000, capability=(9, 0), missing=[])

    def attribute(name, gpu):
        return 0, state.capability[name.name.endswith("MINOR")]

    def no_library(name):
        raise pathfinder.DynamicLibNotFoundError(f"lib{name}.so: invalid ELF header")

    monkeypatch.setattr(driver, "cuInit", lambda flags: (getattr(driver.CUresult, state.start),))
    monkeypatch.setattr(driver, "cuDeviceGetCount", lambda: (0, 1))
    monkeypatch.setattr(driver, "cuDeviceGet", lambda index: (0, index))
    monkeypatch.setattr(driver, "cuDriverGetVersion", lambda: (0, state.version))
    monkeypatch.setattr(driver, "cuDeviceGetAttribute", attribute)
    monkeypatch.setattr(driver, "cuDevicePrimaryCtxRetain", lambda gpu: (0, None))
    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", no_library)
    monkeypatch.setattr(cuda, "_missing_packages", lambda: state.missing)
    monkeypatch.setattr(devices, "_opened", {"cpu": md.device("cpu")})
    monkeypatch.setattr(files, "_warned", set())
    return state


@pytest.mark.filterwarnings("error")
def test_a_machine_without_a_gpu_takes_the_cpu_in_silence(machine):
    machine.start = "CUDA_ERROR_NO_DEVICE"
    assert md.device() == "cpu"


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ({"capability": (7, 0)}, "capability 7.0"),
        ({"missing": ["CuPy"]}, r"needs CuPy.*\[cuda\]"),
        ({"missing": ["CuPy"], "version": 12040}, r"needs CuPy.*\[cuda12\]"),
    ],
)
def test_a_gpu_that_is_left_unused_is_mentioned(machine, changes, told):
    vars(machine).update(changes)
    with pytest.warns(UserWarning, match=told):
        assert md.device() == "cpu"
    with pytest.raises(md.MinidlError, match=told):
        md.device("cuda")


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ({}, "libcudart does not work.*invalid ELF header.*new environment"),
        ({"version": 11080}, "CUDA 11.8.*driver 535"),
        ({"start": "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"}, "SYSTEM_DRIVER_MISMATCH.*nvidia-smi"),
    ],
)
def test_a_broken_installation_is_an_error_and_not_the_cpu(machine, changes, told, capsys):
    vars(machine).update(changes)
    with pytest.raises(LibraryError, match=told):
        md.device()
    assert main(["devices"]) == 0
    assert "unusable" in capsys.readouterr().out
    assert md.available_devices()[0] == "cpu"


def test_both_extras_together_are_refused(machine, monkeypatch, tmp_path):
    for name in ("cupy_cuda12x", "cupy_cuda13x"):
        (tmp_path / f"{name}-14.2.0.dist-info").mkdir()
        (tmp_path / f"{name}-14.2.0.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: 14.2.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(LibraryError, match="both the `cuda` and the `cuda12` extra"):
        md.device()


@pytest.fixture
def wheels(monkeypatch):
    """The real libraries, which PyTorch or an extra has brought, with a stand-in for the packages above them."""
    installed = {each.metadata["Name"].lower().replace("_", "-") for each in importlib.metadata.distributions()}
    if "nvidia-cudnn-cu13" not in installed:
        pytest.skip("needs cuDNN's wheel for CUDA 13")
    for name in ("cupy", "cudnn"):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    monkeypatch.setattr("os.environ", {})


def test_libraries_that_are_too_new_for_the_driver_name_the_other_extra(wheels):
    with pytest.raises(LibraryError, match=r"is for CUDA 13.*supports 12\.4.*\[cuda12\]"):
        libraries.load(12040)


def test_a_package_that_fails_as_it_is_imported_is_named(wheels, monkeypatch, tmp_path):
    (tmp_path / "cudnn.py").write_text("assert False, 'Found 2 libcudnn.so.x'")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cudnn")
    with pytest.raises(LibraryError, match=r"cuDNN's frontend does not work.*Found 2"):
        libraries.load(13000)


class NotSupported(Exception):
    pass


@pytest.mark.parametrize(
    "error",
    [
        NotSupported("No valid engine configs for ConvFwd_"),
        ValueError("plan 3 is excluded by a note filter"),
        RuntimeError("detail::finalize failed with code: CUDNN_STATUS_NOT_SUPPORTED_SHAPE"),
    ],
)
def test_a_decline_of_cudnn_keeps_its_reason(error):
    assert decline_reason(error, NotSupported) == str(error)


@pytest.mark.parametrize(
    ("error", "meaning"),
    [
        (RuntimeError("Unable to load any libcudart.so.* library."), LibraryError),
        (NotSupported("Unable to load any libcudart.so.* library."), LibraryError),
        (NotSupported("finalize failed: CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED"), LibraryError),
        (RuntimeError("CUDNN_STATUS_INTERNAL_ERROR"), LibraryError),
        (AttributeError("no attribute 'get_engine_and_knobs_at_index'"), LibraryError),
        (RuntimeError("CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), DeviceMemoryError),
    ],
)
def test_a_failure_of_cudnn_is_no_decline(error, meaning):
    with pytest.raises(meaning, match="cuDNN"):
        decline_reason(error, NotSupported)
