"""A convolution layer's preference, limit and plans, and its number of spatial axes."""

import pytest

import minidl as md
from minidl import layers, ops
from tests.support.arrays import assert_close, normal
from tests.support.training import forward_backward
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


def network(size):
    three, two = ((3,), (2,)) if len(size) == 1 else (3, 2)
    return layers.Sequential(
        *(layers.CudnnConvolution(8, three, padding="same"), layers.BatchNorm(), layers.ReLU(), layers.MaxPooling(2)),
        *(layers.SeparableConvolution(8, three, padding=1), layers.GroupNorm(2)),
        layers.TransposedConvolution(4, two, 2),
        *(layers.AveragePooling(2), layers.Upsampling(2, mode="linear"), layers.AdaptiveAveragePooling(3)),
    )


@pytest.mark.parametrize("size", [(10,), (4, 6, 5)], ids=["signals", "volumes"])
def test_one_network_takes_signals_and_volumes_and_loads_its_weights_unbuilt(device, size):
    x, dy, exact = normal(2, 3, *size), normal(2, 4, *(3,) * len(size)), network(size).to_device("reference")
    exact.setup(x.shape[1:])
    model = network(size).to_device(device)
    model.load_state_dict(exact.state_dict())
    assert model[0].weight.shape == (8, 3, *(3,) * len(size))
    results = forward_backward(model, x, dy, md.compile)
    scale = max(abs(each).max() for each in results)  # The gradient of a bias before a norm is only rounding.
    for got, expected in zip(results, forward_backward(exact, x, dy), strict=True):
        assert abs(got - expected).max() < 1e-4 * scale
    assert_close(md.compile(model.eval())(x), exact.eval()(x), 1e-4)
    assert [choice.problem.core.op.geometry.rank for choice in model[0].plans().values()] == [len(size)] * 3


@pytest.mark.parametrize("prefer", ["limited_workspace", "autotune"])
def test_volumes_are_convolved_in_slices_of_the_batch_to_keep_within_a_limit(prefer):
    x, dy, limit = normal(8, 2, 5, 6, 7), normal(8, 3, 3, 4, 5), 2**15
    free, limited = layers.Convolution(3, 3), layers.Convolution(3, 3, prefer=prefer, workspace_byte_limit=limit)
    expected = forward_backward(free.to_device("reference"), x, dy)
    limited.to_device("reference").load_state_dict(free.state_dict())
    for got, each in zip(forward_backward(limited, x, dy), expected, strict=True):
        assert_close(got, each, 1e-5)
    for direction, choice in limited.plans().items():
        assert choice.workspace_bytes <= limit < free.plans()[direction].workspace_bytes
        assert choice.source == "measured" if prefer == "autotune" else "in slices" in choice.algorithm


def built(layer, shape):
    layer.setup(shape)
    return layer


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: layers.Convolution(2, 3)(normal(2, 5, 5)), r"for grey images x\[:, None\].*Convolution1D"),
        (lambda: built(layers.Convolution(2, 3), (2, 5, 5))(normal(2, 5, 5)), r"For one image try x\[None\]"),
        (lambda: layers.Convolution3D(2, 3)(normal(2, 5, 5, 5)), r"volumes are \(batch, channels, depth, height"),
        (lambda: layers.Convolution(2, 3)(normal(2, 5)), r"images are \(batch, channels, height, width\)"),
        (lambda: layers.Convolution(2, (3, 3, 3), (2, 2)), r"stride must be one number or one for each of \(depth"),
        (lambda: layers.Convolution(2, 3, padding=(1, 1))(normal(1, 1, 4, 4, 4)), r"padding must be .* \(depth"),
        (lambda: layers.MaxPooling((2, 2))(normal(1, 1, 4, 4, 4)), r"images are \(batch"),
        (lambda: ops.conv3d(normal(1, 4, 4, 4, 2), normal(3, 2, 1, 1, 1)), r"x.transpose\(0, 4, 1, 2, 3\)"),
        (lambda: ops.conv3d(normal(1, 2, 2, 4, 4), normal(3, 2, 3, 3, 3)), "3×3×3 .* padded volume of 2×4×4"),
        (lambda: ops.conv3d(normal(1, 2, 4, 4, 4), normal(3, 2, 3, 3), padding="same"), "a filter is .* depth"),
        (lambda: ops.max_pool1d(normal(1, 2, 3), 4), "does not fit signals"),
    ],
)
def test_a_mistake_about_the_spatial_axes_is_named(call, message):
    with pytest.raises(md.MinidlError, match=message):
        call()
