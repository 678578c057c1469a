"""A convolution layer's preference, limit and plans."""

import pytest

import minidl as md
from minidl import layers
from tests.support.arrays import normal
from tests.support.watching import choices_of


@pytest.mark.parametrize(
    ("prefer", "limit"), [("fastest", None), ("limited_workspace", 2**30), ("no_workspace", 0), ("autotune", 2**30)]
)
def test_each_preference_has_its_default_limit(prefer, limit):
    layer = layers.CudnnConvolution(2, 3, prefer=prefer)
    assert (layer.prefer, layer.workspace_byte_limit) == (prefer, limit)
    assert layers.Convolution(2, 3, workspace_byte_limit="8MiB").workspace_byte_limit == 2**23


def test_a_separable_convolution_hands_its_preference_and_limit_to_both_parts_and_prints_them():
    layer = layers.SeparableConvolution(2, 3, prefer="limited_workspace", workspace_byte_limit="1KiB")
    assert str(layer).count("prefer='limited_workspace', workspace_byte_limit=1024") == 2
    assert [part.workspace_byte_limit for part in (layer.depthwise, layer.pointwise)] == [1024, 1024]


def test_plans_are_empty_before_any_input_and_after_a_move(other_device):
    layer = layers.Convolution(2, 3)
    layer.setup((3, 5, 5))
    assert layer.plans() == {}
    layer(normal(2, 3, 5, 5))
    assert list(layer.plans()) == ["forward", "backward_data", "backward_filter"]
    assert layer.to_device(other_device).plans() == {}


@pytest.mark.parametrize(
    ("own", "settings", "algorithm"),
    [
        ({}, {"prefer": "no_workspace"}, "tap_by_tap"),
        ({"prefer": "fastest"}, {"prefer": "no_workspace"}, "im2col"),
        ({"prefer": "no_workspace"}, {"prefer": "fastest"}, "tap_by_tap"),
        ({"workspace_byte_limit": 8}, {"workspace_byte_limit": "1GiB"}, "tap_by_tap"),
        ({"workspace_byte_limit": "1GiB"}, {"workspace_byte_limit": 8}, "tap_by_tap"),
    ],
)
def test_the_layers_preference_and_the_smaller_limit_reach_backward(own, settings, algorithm):
    layer, device = layers.Convolution(2, 3, **own), md.device("reference")
    with choices_of(device) as choices:
        with md.settings(**settings):
            y = layer.to_device(device)(normal(2, 3, 5, 5))
        layer.backward(y)
    assert [choice.algorithm for choice in choices if choice.problem.op.direction] == [algorithm] * 3


def test_a_new_preference_takes_effect_at_the_next_call(mode):
    layer = layers.Convolution(2, 3).to_device("reference")
    call, algorithms = mode(layer), []
    for layer.prefer in ("fastest", "no_workspace", "fastest"):
        call(normal(2, 3, 5, 5))
        algorithms.append(layer.plans()["forward"].algorithm)
    assert algorithms == ["im2col", "tap_by_tap", "im2col"]


@pytest.mark.gpu
def test_with_cudnn_turned_off_only_a_plain_convolution_runs():
    plain, strict = (kind(2, 3).to_device("cuda") for kind in (layers.Convolution, layers.CudnnConvolution))
    with md.settings(engines={"cudnn": []}):
        plain(normal(2, 3, 5, 5))
        with pytest.raises(md.MinidlError, match="cudnn"):
            strict(normal(2, 3, 5, 5))
    assert plain.plans()["forward"].engine == "cuda"
