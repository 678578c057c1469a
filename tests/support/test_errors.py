"""What users get wrong, and the MinidlError that tells them the way out."""

import pickle

import numpy as np
import pytest

import minidl as md
from minidl import layers, ops, optim
from tests.support.arrays import normal
from tests.support.training import batch, tiny_cnn

X, IMAGES = md.tensor(normal(2, 3)), batch()[0]
W = md.Variable(normal(3))


def under(**settings):
    with md.settings(**settings):
        layers.Convolution(2, 3)(IMAGES)


def ask(*args, **kwargs):
    with md.Tape() as tape:
        y = (W * W).sum()
    tape.gradients(y, *args, **kwargs)


def subtract_in_place(w):
    w -= 1


MISTAKES = {
    "calling_the_tensor_class": (lambda: md.Tensor([1.0]), "md.tensor"),
    "text_as_values": (lambda: md.tensor("a"), "tensors hold"),
    "ragged_list": (lambda: md.tensor([[1], [1, 2]]), "could not be read"),
    "unknown_dtype": (lambda: X.astype("f32"), "not a dtype"),
    "unknown_device": (lambda: X.to_device("gpu"), "'cuda'"),
    "absent_gpu": (lambda: md.device("cuda:999"), "(?i)gpu|cuda"),
    "two_devices": (lambda: X + X.to_device("reference"), "cpu and reference"),
    "no_broadcast": (lambda: X + X.T, r"\(2, 3\) and \(3, 2\)"),
    "inner_sizes": (lambda: X @ X, "inner sizes"),
    "index_out_of_range": (lambda: X[5], "axis 0"),
    "index_by_mask": (lambda: md.compile(lambda x: x[x > 0])(X), "ops.where"),
    "item_assignment": (lambda: X.__setitem__(0, 1), "x.at"),
    "reshape": (lambda: X.reshape(4, -1), "cannot become"),
    "axis": (lambda: X.sum(2), "axis 2"),
    "ddof": (lambda: ops.var(X, ddof="1"), "ddof"),
    "item_of_many": (lambda: X.item(), "one element"),
    "pickling": (lambda: pickle.dumps(tiny_cnn()), "md.save"),
    "integer_weights": (lambda: md.Variable([1, 2]), "trainable=False"),
    "device_as_trainable": (lambda: md.Variable(1.0, "cuda"), "True or False"),
    "assigning_another_shape": (lambda: W.assign([1, 2]), r"\(3,\)"),
    "updating_in_place": (lambda: subtract_in_place(W), "assign"),
    "replacing_a_weight": (lambda: setattr(tiny_cnn()[0], "weight", X), r"weight\.assign"),
    "training_integers": (lambda: setattr(md.Variable([1], False), "trainable", True), "holds floats"),
    "dilation_as_ceil_mode": (lambda: layers.MaxPooling(3, 2, 1, 1), "ceil_mode"),
    "wrt_method": (lambda: ask(tiny_cnn().parameters), "wrt lists"),
    "wrt_array": (lambda: ask([IMAGES]), "md.tensor"),
    "seed_shape": (lambda: ask(seed=[1, 2]), r"\(2,\)"),
    "float_labels": (lambda: ops.cross_entropy(X, [0.0, 1.0]), "integer labels"),
    "one_hot_labels": (lambda: ops.cross_entropy(X, np.eye(2, 3, dtype=int)), "class numbers"),
    "preference": (lambda: under(prefer="fast"), "'fastest'"),
    "precision": (lambda: under(precision="half"), "'fp16'"),
    "negative_limit": (lambda: under(workspace_byte_limit=-1), "64MiB"),
    "limit_in_words": (lambda: layers.Convolution(2, 3, workspace_byte_limit="lots"), "64MiB"),
    "layer_preference": (lambda: layers.CudnnConvolution(2, 3, prefer="quick"), "'autotune'"),
    "timed_determinism": (lambda: under(deterministic=True, prefer="autotune"), "timing"),
    "engines_as_list": (lambda: under(engines=["cudnn"]), "families"),
    "no_engine_allowed": (lambda: under(engines={"jit": [], "numpy": []}), "engines setting"),
    "channels_last": (lambda: tiny_cnn()(normal(4, 6, 6, 2)), r"model\.0 \(CudnnConvolution\).*transpose"),
    "no_batch_axis": (lambda: tiny_cnn()(IMAGES[0]), r"x\[None\]"),
    "other_image_size": (lambda: tiny_cnn()(normal(4, 2, 8, 8)), r"model\.5 \(Dense\).*36"),
    "bytes_as_images": (lambda: tiny_cnn()(IMAGES.astype(np.uint8)), "astype"),
    "list_as_input": (lambda: tiny_cnn()(IMAGES.tolist()), "md.tensor"),
    "input_on_another_device": (lambda: tiny_cnn()(md.tensor(IMAGES, "reference")), "reference and cpu"),
    "labels_as_second_input": (lambda: tiny_cnn()(*batch()), r"model\.0.*2 inputs"),
    "second_input_to_build": (lambda: layers.Dense(2)(X, X), "2 inputs.*build"),
    "unknown_keyword": (lambda: tiny_cnn()(IMAGES, training=True), "training"),
    "unpacked_sample_shape": (lambda: tiny_cnn().setup(2, 6, 6), r"setup\(\("),
    "kernel_too_large": (lambda: layers.Convolution(2, 9)(IMAGES), "larger than"),
    "groups": (lambda: layers.Convolution(3, 1, groups=3)(IMAGES), "groups=3"),
    "padding": (lambda: layers.Convolution(2, 3, padding="full"), "'same'"),
    "dense_given_both_widths": (lambda: layers.Dense(784, 10), "only its output width"),
    "batch_norm_given_channels": (lambda: layers.BatchNorm(32), "momentum"),
    "weight_before_build": (lambda: layers.Dense(2).weight, "setup"),
    "number_as_initialiser": (lambda: layers.Layer().parameter((2,), 0.0), "init.zeros"),
    "misshapen_initialiser": (lambda: layers.Layer().parameter((2,), lambda *_: np.ones(3)), r"\(3,\)"),
    "list_of_layers": (lambda: layers.Sequential([layers.ReLU()]), "Unpack"),
    "layer_class": (lambda: layers.Sequential(layers.ReLU), r"ReLU\(\.\.\.\)"),
    "recording_a_name": (lambda: md.record("conv").__enter__(), "layers"),
    "optimising_a_model": (lambda: optim.SGD(tiny_cnn(), 0.1), "parameters"),
    "optimising_arrays": (lambda: optim.SGD(tiny_cnn().state_dict().values(), 0.1), "parameters"),
    "optimising_nested_lists": (lambda: optim.SGD([[W]], 0.1), "parameters"),
    "group_of_a_layer": (lambda: optim.SGD([{"params": tiny_cnn()[0]}], 0.1), "parameters"),
    "group_option": (lambda: optim.SGD([{"params": [W], "betas": 1}], 0.1), "betas"),
    "optimiser_without_a_rule": (lambda: optim.Optimizer([W], 0.1), "SGD"),
    "batch_axis_in_a_reshape": (lambda: layers.Reshape((-1, -1)), "batch axis"),
    "negative_rate": (lambda: optim.SGD([W], -1), "lr"),
    "schedule_class": (lambda: optim.SGD([W], optim.OneCycle), r"OneCycle\(\.\.\.\)"),
    "schedule_of_many": (lambda: optim.SGD([W], lambda step: W).step({W: W}), "one number"),
    "gradients_as_list": (lambda: optim.SGD([W], 0.1).step([W]), "dict"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_gets_an_error_that_points_to_its_repair(name):
    mistake, message = MISTAKES[name]
    with pytest.raises(md.MinidlError, match=message):
        mistake()


def test_a_fault_inside_a_users_forward_is_not_disguised():
    class Faulty(layers.Layer):
        def forward(self, x):
            return len(3)

    with pytest.raises(TypeError, match="has no len") as caught:
        Faulty()(X)
    assert not isinstance(caught.value, md.MinidlError)


def test_running_out_of_memory_is_an_error_after_which_the_device_still_works(device):
    with pytest.raises(md.MinidlError, match=r"(?i)allocate|memory"):
        device.allocate(2**50)
    assert (md.tensor(1.0, device) + 1).item() == 2
