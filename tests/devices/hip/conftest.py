"""The real `hip` device, through AMD's real bindings, over the stand-ins for ROCm's libraries in stand_in/.

`.ci/platforms amd` builds those, and names its folder in MINIDL_TEST_AMD. Without that, only the tests that need no
ROCm are collected. Each kernel runs on the emulator, and its source is left in the folder for the real hiprtc.
"""

import ctypes
import hashlib
import os
import re
from pathlib import Path

import pytest

import minidl as md
from minidl.core import device as devices
from minidl.devices import hip
from tests.devices.gpu import emulator

FOLDER = os.environ.get("MINIDL_TEST_AMD")
collect_ignore = [] if FOLDER else ["stood_in", "real"]

WIDTHS = {"wave64": 0, "wave32": 1}  # The indices of the stand-in's GPUs that compute,
PLANNERS = {"gfx90a": 2, "gfx942": 3, "gfx1100": 4}  # and of those that skip all arithmetic.

# In its own namespace, AMD's intrinsics.cuh takes the place of the emulator's functions, on top of these.
PRELUDE = """
#undef shuffle
#define __shfl(word, place, width) exchange(word, threadIdx.x / (width) * (width) + (place))
#define __builtin_amdgcn_rcpf(a) (1 / (a))
#define __builtin_amdgcn_exp2f __builtin_exp2f
namespace amd {
"""


def emulated(compiler, source):
    """Stand for `Hiprtc.compile`: return the image of a module as the stand-in's hipModuleLoadData takes it."""
    target, only_plans = compiler.target, compiler.target.multiprocessors > 3
    folder = Path(
        FOLDER, "sources", target.architecture.partition(":")[0] if only_plans else f"small-{target.warp_width}"
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / hashlib.sha256(source.encode()).hexdigest()).write_text(source, encoding="utf-8")
    if only_plans:
        return b"0\0"
    kernels = re.findall(r"__global__ .*?(\w+)\(const __grid_constant__ (\w+)", source)
    sizes = "".join(f'extern "C" const int bytes_{name} = sizeof({argument});\n' for name, argument in kernels)
    path = Path(FOLDER, "emulated")
    path.mkdir(exist_ok=True)
    built = emulator.library(f"{PRELUDE}{source}{sizes}}}\nusing namespace amd;\n", target, emulator.workshop().name)
    kept = path / Path(built._name).name  # The cache of kernels outlives this process's workshop.
    kept.write_bytes(Path(built._name).read_bytes())
    return f"{emulator.has_barriers(source):d}{kept}\0".encode()


@pytest.fixture(scope="session")
def stand_in():
    """The stand-in library, whose variables a test may set."""
    from minidl.devices.hip.hiprtc import Hiprtc

    emulator.workshop()  # The compiling threads would each make one.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Hiprtc, "compile", emulated)
        yield ctypes.CDLL(f"{os.environ['ROCM_PATH']}/lib/libamdhip64.so")


def unchecked(index):
    """Return a GPU without its first check, which has tests of its own."""
    name = f"hip:{index}"
    if name not in devices._opened:
        devices._opened[name] = hip.open_device(index)
    return md.device(name)


@pytest.fixture(params=WIDTHS)
def device(request, stand_in):
    return unchecked(WIDTHS[request.param])


@pytest.fixture
def gpu(stand_in):
    """A device that has met no problem yet, for what does not depend on the width."""
    return hip.open_device(0)


@pytest.fixture
def switch(stand_in):
    """A function that sets a variable of the stand-in's until the test ends."""
    variables = []

    def assign(name, value):
        variables.append(ctypes.c_int.in_dll(stand_in, name))
        variables[-1].value = value

    yield assign
    for variable in variables:
        variable.value = 0
