"""Convolutions of other ranks as 2-D ones, and the records that were stored for them."""

from pathlib import Path

import msgspec
import numpy as np
import pytest

import minidl as md
from minidl import layers
from minidl.ir.dtypes import FLOAT64
from minidl.tuning import database
from minidl.tuning.planar import planar
from tests.devices.gpu.candidates import in_float64, operands, problems
from tests.support.arrays import assert_close, normal

FIRST_RELEASE = Path(__file__).parents[1] / "fixtures" / "tuning-v1-layers.json"


def with_same_bytes(array, shape):
    return np.moveaxis(np.moveaxis(array, 1, -1).reshape(shape[0], *shape[2:], shape[1]), -1, 1)


@pytest.mark.parametrize(
    ("size", "kernel", "options", "expected"),
    [
        ((9,), (3,), {"stride": (2,), "padding": ((1, 2),), "dilation": (2,)}, (2, 4, 1, 9)),
        ((3, 5, 6), (1, 3, 2), {"stride": (1, 2, 1)}, (6, 4, 5, 6)),
        ((3, 5, 6), (2, 1, 1), {"padding": ((1, 0), (0, 0), (0, 0))}, (2, 4, 3, 30)),
        ((3, 5, 6), (1, 1, 1), {}, (6, 4, 5, 6)),
        ((3, 2, 5, 6), (1, 2, 1, 1), {}, (6, 4, 2, 30)),
        ((3, 5, 6), (2, 1, 2), {}, (2, 4, 3, 5, 6)),
        ((3, 5, 6), (1, 3, 3), {"stride": (2, 1, 1)}, (2, 4, 3, 5, 6)),
        ((3, 5, 6), (1, 3, 3), {"padding": ((0, 1), (0, 0), (0, 0))}, (2, 4, 3, 5, 6)),
    ],
)
def test_the_planar_convolution_does_the_same_to_the_same_bytes(size, kernel, options, expected):
    three = problems((2, 4, *size), (6, 2, *kernel), FLOAT64, groups=2, **options)
    assert planar(three[0]).inputs[0].shape == expected
    for problem in three:
        restated, arrays = planar(problem), operands(problem)
        same = [with_same_bytes(array, spec.shape) for array, spec in zip(arrays, restated.inputs, strict=True)]
        assert_close(with_same_bytes(in_float64(restated, same), problem.outputs[0].shape), in_float64(problem, arrays))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: layers.Convolution1D(8, 5, 2, (1, 2), 2, groups=2), (4, 6, 40)),
        (lambda: layers.Convolution(8, 3, padding=1), (4, 8, 9, 10)),
    ],
    ids=["signals", "images"],
)
def test_what_the_first_release_measured_for_a_layer_is_still_found(make, shape, tuning_database):
    device, x = md.device("reference"), normal(*shape)
    records = database.from_json(FIRST_RELEASE)
    tuning_database.add([msgspec.structs.replace(record, libraries=device.libraries) for record in records])
    device.selector.forget()
    layer = make().to_device(device)
    layer.backward(layer(x))
    assert [choice.source for choice in layer.plans().values()] == ["database"] * 3
    md.compile(layer.eval())(x)  # This fuses the bias.
    assert layer.plans()["forward"].source == "database"
    device.selector.forget()
