import subprocess
import sys

import minidl as md

HEAVY = {"cupy", "cudnn", "cuda", "llvmlite", "onnx", "mpi4py", "torch", "jax", "tqdm", "http", "ssl"}
HEAVY |= {"PIL", "jinja2", "filelock", "huggingface_hub", "tensorboardX"}


def test_importing_minidl_loads_no_device_and_no_heavy_library():
    program = "import sys, minidl; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "minidl.layers" in loaded
    assert [name for name in loaded if name.partition(".")[0] in HEAVY or name.startswith("minidl.devices")] == []


def test_every_public_name_exists():
    for package in (md, md.data, md.layers, md.models, md.ops, md.optim, md.training):
        assert [name for name in package.__all__ if not hasattr(package, name)] == []
