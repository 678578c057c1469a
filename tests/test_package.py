import graphlib
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import minidl as md

HEAVY = {"cupy", "cudnn", "cuda", "rocm", "llvmlite", "onnx", "mpi4py", "torch", "jax", "tqdm", "http", "ssl"}
HEAVY |= {"PIL", "jinja2", "filelock", "huggingface_hub", "tensorboardX"}
DEVICES = {f"minidl.devices.{name}" for name in ("base", "cpu", "cuda", "hip", "reference")}


def test_importing_minidl_loads_no_device_and_no_heavy_library():
    program = "import sys, minidl; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "minidl.layers" in loaded
    assert [name for name in loaded if name.partition(".")[0] in HEAVY or name in DEVICES] == []


def import_circle(package):
    """Return modules that import each other in a circle, or []. Imports in functions and for typing count too."""
    graph = pytest.importorskip("grimp").build_graph(package, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def test_no_modules_import_each_other_in_a_circle():
    assert import_circle("minidl") == []


def test_a_circle_is_found_through_a_package_a_function_and_type_checking(tmp_path, monkeypatch):
    (package := tmp_path / "planted").mkdir()
    (package / "__init__.py").write_text("def f():\n    from planted import a\n")
    (package / "a.py").write_text("from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import planted.b\n")
    (package / "b.py").write_text("from planted import f\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert set(import_circle("planted")) == {"planted", "planted.a", "planted.b"}


def test_every_public_name_exists():
    for package in (md, md.data, md.distributed, md.layers, md.models, md.onnx, md.ops, md.optim, md.training):
        assert [name for name in package.__all__ if not hasattr(package, name)] == []


def test_the_reference_is_current_and_describes_every_name():
    docs = Path(__file__).parents[1] / "docs"
    text = runpy.run_path(str(docs / "make_api.py"))["reference"]()
    assert text == (docs / "api.md").read_text(encoding="utf-8"), "run python docs/make_api.py"
    assert re.findall(r"^### (.*)\n\n(?:`.*`\n\n)?#", text, re.MULTILINE) == []
