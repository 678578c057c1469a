"""What the user is told when a problem cannot have a fast solver: a broken library, a last resort, a precision."""

import numpy as np
import pytest

import minidl as md
from minidl import layers
from minidl.codegen.contraction import Contraction
from minidl.ir.dtypes import FLOAT32
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.ops.convolution import ConvForward, Geometry
from minidl.support import files
from minidl.support.errors import LibraryError
from tests.tuning.fakes import HUGE, NONE, Fake, FakeDevice

LARGE = Problem(
    ConvForward(Geometry()),
    (Spec.channels_last((32, 64, 56, 56), FLOAT32), Spec.channels_last((64, 64, 3, 3), FLOAT32)),
)


def with_last_resort(better):
    naive = Fake(NONE, engine="cuda")
    naive.last_resort = True
    return FakeDevice(better, naive)


@pytest.mark.parametrize(
    ("better", "limit", "reason"),
    [
        (Fake(), None, "cudnn: it has no algorithm"),
        (Fake(refusal="the filter is too wide"), None, "cudnn: the filter is too wide"),
        (Fake(HUGE), 0, "huge needs 7.0 GiB, over the limit"),
    ],
)
def test_a_large_problem_on_a_last_resort_is_reported_with_the_reason(better, limit, reason, monkeypatch):
    monkeypatch.setattr(files, "_warned", set())
    with pytest.warns(UserWarning, match=f"last resort.*{reason}"):
        assert with_last_resort(better).pick(of=LARGE, workspace_byte_limit=limit).engine == "cuda"


@pytest.mark.filterwarnings("error")
def test_a_small_problem_or_a_fast_solver_is_not_reported():
    assert with_last_resort(Fake()).pick().engine == "cuda"
    assert with_last_resort(Fake(NONE)).pick(of=LARGE).engine == "cudnn"


class BrokenLibrary(Fake):
    def bind(self, *arguments):
        raise LibraryError("cuDNN does not work")


def test_a_search_neither_hides_nor_remembers_a_broken_library(tuning_database):
    with pytest.raises(LibraryError):
        FakeDevice(BrokenLibrary(NONE)).tune()
    assert FakeDevice(Fake(NONE)).tune().source == "measured"


def test_the_compiler_does_not_take_a_broken_library_for_a_missing_fusion():
    class BrokenFusion(Fake):
        ops = (Contraction,)

        def candidates(self, problem, context):
            raise LibraryError("cuDNN does not work")

    model = layers.Sequential(layers.Convolution(2, 1), layers.ReLU()).to_device(FakeDevice(BrokenFusion(), Fake(NONE)))
    model.setup((1, 4, 4))
    with pytest.raises(LibraryError):
        md.compile(model.eval())(np.ones((1, 1, 4, 4), np.float32))


@pytest.mark.parametrize("precision", ["bf16", "tf32"])
def test_a_precision_that_the_device_lacks_is_an_error(precision, mode):
    turing = FakeDevice()
    turing.precisions = ("fp32", "fp16")
    x, square = md.tensor(np.eye(2, dtype=np.float32), turing), mode(lambda x: x @ x)
    with md.settings(precision=precision), pytest.raises(md.MinidlError, match=f"no {precision}.*'fp32' or 'fp16'"):
        square(x)
    with md.settings(precision="fp16"):
        assert square(x).numpy().tolist() == [[1, 0], [0, 1]]
