"""One contestant of `benchmarks.cpu`, in a process of its own, which times a round whenever it is asked to."""

import ctypes
import gc
import importlib
import re
import sys
import tempfile
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

import minidl as md
from benchmarks import cpu, workloads
from minidl.devices.cpu import threads

LONG_STEP = 0.5  # seconds, in which a cold start is lost


def with_minidl(name, row):
    step, inputs = workloads.build(row, "cpu", "fp32")
    function = step.__wrapped__ if name == "minidl-eager" else step
    return lambda: function(*inputs), md.device("cpu").describe()


def with_torch(name, row):
    import torch

    from benchmarks.contestants import with_torch

    def compiler(function):
        options = {"freezing": not row.training}  # lets it fuse into oneDNN's convolutions and pack their filters once
        return torch.compile(function, dynamic=False, options=options) if name == "torch-compile" else function

    torch.set_num_threads(threads.count())
    return with_torch.build(row, "cpu", compiler, torch.float32), f"PyTorch {torch.__version__}"


def with_onnxruntime(name, row):
    import onnxruntime
    import torch

    from benchmarks import torch_models

    images = np.ascontiguousarray(workloads.batch_for(row)[0], np.float32)
    model, options = torch_models.twin_of(workloads.model_for(row, "cpu"), row), onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads.count()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        torch.onnx.export(model, (torch.from_numpy(images),), path, input_names=["images"], opset_version=20)
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, {"images": images})[0], f"ONNX Runtime {onnxruntime.__version__}"


# Each with the modules that it needs, whose own size is no part of a step's memory.
CONTESTANTS = {
    "minidl": (with_minidl, []),
    "minidl-eager": (with_minidl, []),
    "torch-eager": (with_torch, ["torch._dynamo"]),  # which its optimisers import
    "torch-compile": (with_torch, ["torch._inductor.compile_fx"]),
    "onnxruntime": (with_onnxruntime, ["onnxruntime", "onnxscript", "torch._dynamo"]),
}


def peak_since_last_asked():
    """Of resident memory, in bytes; 0 where Linux's /proc cannot say. What the C library holds unused is released."""
    with suppress(OSError, AttributeError, TypeError):
        peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        return peak
    return 0


def keep_freed_memory():
    """Have glibc serve every size from its heap, and never shrink that. Other C libraries are left as they are."""
    trim_threshold, most_mappings = -1, -4  # These are mallopt's numbers for the two settings.
    with suppress(OSError, AttributeError, TypeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(most_mappings, 0)
        mallopt(trim_threshold, -1)


def main(descriptor, key, name, size):
    connection, row, (enter, modules) = Connection(int(descriptor)), cpu.ROWS[key].work, CONTESTANTS[name]
    md.device("cpu")
    for module in modules:
        importlib.import_module(module)
    at_rest, start = peak_since_last_asked(), time.perf_counter()
    step, versions = enter(name, row.tiny() if size == "tiny" else row)
    first = np.asarray(step())
    details = {
        "versions": versions,
        "warm_up_seconds": time.perf_counter() - start,
        "first": first.ravel()[:8].tolist(),
    }
    peak_since_last_asked()
    step()
    details["peak_bytes"] = max(peak_since_last_asked() - at_rest, 0)  # A heap that is kept would hold more.
    if not name.startswith("minidl"):
        keep_freed_memory()
    step()
    connection.send(details)
    elapsed, steps = 0, 1
    while (seconds := connection.recv()) is not None:
        if elapsed / steps < LONG_STEP:
            step()  # after a rest, the caches are cold and the threads asleep
        start, steps = time.perf_counter(), 0
        while not steps or time.perf_counter() < start + seconds:
            result, steps = step(), steps + 1
        elapsed = time.perf_counter() - start
        if not np.isfinite(np.asarray(result)).all():
            raise ArithmeticError("the step's result is not finite")
        connection.send({"ms": 1e3 * elapsed / steps})
    connection.send({})


if __name__ == "__main__":
    main(*sys.argv[1:])
