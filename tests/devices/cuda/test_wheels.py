"""An install that has only wheels: what cuDNN's planning needs comes from them, and the driver's calls fit them."""

import ast
import importlib.util
import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest

import minidl

driver = pytest.importorskip("cuda.bindings.driver")

# At the first plan, the frontend opens the runtime and cuDNN opens its engines as this script does. Where CuPy and the
# frontend are not installed they are stood in for, since it is the libraries under them that are being looked for.
LOAD = """
import ctypes, importlib.util, os, sys, types
for name in ("cupy", "cudnn"):
    if importlib.util.find_spec(name) is None:
        sys.modules[name] = types.ModuleType(name)
from minidl.devices.cuda import libraries
libraries.load(99000)
libraries.shared_library("cublas")
ctypes.CDLL(os.environ["CUDNN_FRONTEND_CUDART_LIB_NAME"], os.RTLD_NOLOAD)
ctypes.CDLL("libcudnn_engines_precompiled.so.9")
print(open("/proc/self/maps").read())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's map of memory")
def test_everything_that_planning_needs_is_loaded_from_the_wheels(tmp_path):
    wheels = importlib.util.find_spec("nvidia")
    if wheels is None or not any(Path(folder, "cudnn").is_dir() for folder in wheels.submodule_search_locations):
        pytest.skip("needs cuDNN's wheel")
    hidden = {"CUDA_HOME", "CUDA_PATH", "CUDNN_FRONTEND_CUDART_LIB_NAME"}
    variables = {name: value for name, value in os.environ.items() if name not in hidden}
    for name in ("libcudnn.so.9", "libcudnn_engines_precompiled.so.9", "libcudart.so.12", "libcudart.so.13"):
        (tmp_path / name).write_text("a system's copy, which must be left alone")
    variables["LD_LIBRARY_PATH"] = str(tmp_path)
    done = subprocess.run([sys.executable, "-c", LOAD], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    mapped = {Path(line.split(maxsplit=5)[-1]) for line in done.stdout.splitlines() if ".so" in line}
    for library in ("libcudart.", "libnvrtc.", "libcudnn.", "libcudnn_graph.", "libcudnn_heuristic.", "libcublas."):
        copies = [path for path in mapped if path.name.startswith(library)]
        assert len(copies) == 1, f"{library}so is loaded {len(copies)} times"
        assert any(copies[0].is_relative_to(Path(folder).resolve()) for folder in wheels.submodule_search_locations)


def uses_of_the_bindings():
    """Each `driver.name` and `nvrtc.name` of NVIDIA's in the package, with the call that it is the function of."""
    for path in Path(minidl.__file__).parent.rglob("*.py"):
        if "cuda.bindings" not in (text := path.read_text(encoding="utf-8")):
            continue
        tree = ast.parse(text)
        calls = {node.func: node for node in ast.walk(tree) if isinstance(node, ast.Call)}
        for node in ast.walk(tree):
            name = ast.unparse(node) if isinstance(node, ast.Attribute) else ""
            if name.startswith(("driver.cu", "driver.CU", "nvrtc.nvrtc")) and "(" not in name:
                yield name, calls.get(node)


def test_every_call_agrees_with_the_installed_bindings():
    """`.ci/platforms cuda` runs this under the bindings of CUDA 12 and of CUDA 13."""
    from cuda.bindings import nvrtc

    lengths = {"grid": 2, "NO_EDGE_DATA": int(driver.CUDA_VERSION >= 13000)}
    uses = list(uses_of_the_bindings())
    assert len(uses) > 40
    for name, call in uses:
        module, *parts = name.split(".")
        found = {"driver": driver, "nvrtc": nvrtc}[module]
        for part in parts:
            found = getattr(found, part)
        if call is not None and not isinstance(found, type):
            count = sum(lengths[ast.unparse(a.value)] if isinstance(a, ast.Starred) else 1 for a in call.args)
            assert count == len(inspect.signature(found).parameters), name
