"""What to write in place of PyTorch's names. Asking for one of them raises an error with its repair."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from minidl.support.errors import DTypeError, TorchNameError


def _table(repairs: Mapping[str, str]) -> dict[str, str]:
    """Return each name's repair, from a dict whose keys are names separated by spaces."""
    return {name: repair for names, repair in repairs.items() for name in names.split()}


_GRADIENTS = (
    "Compute the loss inside `with md.Tape() as tape:`. Then `grads = tape.gradients(loss)` is a dict from each "
    "Variable to its gradient, for `optimizer.step(grads)`"
)
_NOTHING_TO_ZERO = "Leave it out: `tape.gradients(loss)` starts from zero. optim.Accumulator adds up several"
_CHANNEL_DROPOUT = "Write x * ops.dropout(ops.ones_like(x[:, :, :1, :1]), p, self.training)"
_NO_GRAD = "Leave it out: only `with md.Tape():` and a layer in training mode record anything. Call model.eval()"

TENSOR = _table(
    {
        "backward grad grad_fn retain_grad": _GRADIENTS,
        "requires_grad requires_grad_": "Write tape.gradients(loss, [x]), or set a Variable's `trainable`",
        "to cuda cpu": 'Write x.to_device("cuda") for a device, and x.astype("float16") for a type',
        "float double half bfloat16 long int bool type type_as": 'Write x.astype("float32"), or name another type',
        "detach": "Write ops.stop_gradient(x), or x.numpy() for the values",
        "data": "Write x.numpy() to read it, and x.assign(values) to change a Variable",
        "clone contiguous copy": "Leave the call out: a tensor never changes, and any layout will do",
        "view view_as reshape_as unflatten": "Write x.reshape(shape)",
        "permute": "Write x.transpose(0, 2, 1), which takes the whole order of the axes",
        "t": "Write x.T",
        "unsqueeze": "Write x[:, None], or ops.expand_dims(x, axis)",
        "expand expand_as": "Write ops.broadcast_to(x, shape)",
        "repeat": "Write ops.tile(x, counts), or ops.repeat(x, count, axis) to repeat each element",
        "dim ndimension": "Write x.ndim",
        "numel nelement": "Write x.size",
        "masked_fill masked_fill_": "Write ops.where(mask, value, x)",
        "clamp clamp_": "Write ops.clip(x, low, high)",
        "chunk split unbind": "Write ops.split(x, parts, axis), which takes the number of parts",
        "gather": "Write ops.take_along_axis(x, indices, axis)",
        "scatter scatter_ scatter_add scatter_add_ index_add index_add_": "Write x = x.at[index].set(values), or .add",
        "topk": "Write ops.top_k(x, k)",
        "pow add sub mul div mm bmm eq": "Write the operator, as in x ** 2, x @ y or x == y",
        "copy_ fill_ zero_ add_ sub_ mul_ div_": "A tensor never changes. Change a Variable with x.assign(values)",
        "new_zeros new_ones new_full new_tensor": "Write ops.zeros(shape, like=x), ops.full or ops.asarray",
        "register_hook": "Write tape.gradients(loss, [x]) to see a gradient, and ops.with_gradient to change one",
        "normal_ uniform_": "Write layers.init.fill(x, layers.init.normal())",
    }
)

LAYER = _table(
    {
        "to cuda cpu": 'Write model.to_device("cuda") for a device, and model.as_type("float16") for a type',
        "float double half bfloat16": 'Write model.as_type("float16"), or mix them by md.settings(precision="bf16")',
        "zero_grad": _NOTHING_TO_ZERO,
        "requires_grad_": "Write layer.freeze() or layer.unfreeze()",
        "modules named_modules apply get_submodule": "Write `for name, layer in model.named_layers():`",
        "children": "Write model.named_children()",
        "set_submodule add_module": "Assign to an attribute, or write model.replace(name, layer)",
        "buffers named_buffers": "model.variables() has the parameters and the statistics",
        "register_buffer": "Keep md.Variable(values, trainable=False) in an attribute",
        "register_parameter": "Keep md.Variable(values) in an attribute",
        "register_forward_hook": "Write `with md.record(layer) as outputs:`",
    }
)

OPTIMIZER = _table({"zero_grad": _NOTHING_TO_ZERO, "get_last_lr": "Write optimizer.current_lr"})

PACKAGE = _table(
    {
        "nn": "Layers are in md.layers, and functions in md.ops",
        "no_grad inference_mode enable_grad set_grad_enabled": _NO_GRAD,
        "autograd grad": _GRADIENTS,
        "func functional_call": "Write model.with_parameters({variable: tensor})(x)",
        "jit": "Write @md.compile",
        "autocast amp": 'Write `with md.settings(precision="bf16"):`',
        "manual_seed": "Write md.seed(n)",
        "from_numpy as_tensor": "Write md.tensor(array)",
        "Parameter": "Write md.Variable(values)",
        "cuda": "md.device() is the best device there is, and md.available_devices() lists them all",
        "float32 float64 float16 bfloat16 int32 int64 long": 'A type is its name, such as "float32", or NumPy\'s',
    }
)

LAYERS = _table(
    {
        "Module": "Subclass layers.Layer",
        "Linear LazyLinear": "Write layers.Dense(out_features): a layer takes its input width from its first input",
        "Conv1d Conv2d Conv3d": "Write layers.Convolution(out_channels, kernel_size), with no input channels; "
        "for signals, layers.Convolution1D",
        "ConvTranspose1d ConvTranspose2d ConvTranspose3d": "Write layers.TransposedConvolution",
        "BatchNorm1d BatchNorm2d BatchNorm3d": "Write layers.BatchNorm(), with no width",
        "InstanceNorm1d InstanceNorm2d InstanceNorm3d": "Write layers.InstanceNorm(), with no width",
        "MaxPool1d MaxPool2d MaxPool3d": "Write layers.MaxPooling",
        "AvgPool1d AvgPool2d AvgPool3d": "Write layers.AveragePooling",
        "AdaptiveAvgPool1d AdaptiveAvgPool2d AdaptiveAvgPool3d": "Write layers.AdaptiveAveragePooling",
        "Upsample": "Write layers.Upsampling(factor)",
        "ModuleList ModuleDict ParameterList ParameterDict": "Keep a plain list or dict in an attribute",
        "Parameter": "Write md.Variable(values), or self.parameter(shape, initialiser)",
        "TransformerEncoderLayer TransformerDecoderLayer": "Write layers.TransformerBlock",
        "CrossEntropyLoss MSELoss L1Loss BCEWithLogitsLoss": "A loss is a function, such as ops.cross_entropy",
        "Dropout1d Dropout2d Dropout3d": _CHANNEL_DROPOUT,
        "LSTMCell GRUCell RNNCell": "Call layers.LSTM, GRU or RNN on one step, as in lstm(x[:, None], state)",
        "ZeroPad2d ConstantPad2d ReflectionPad2d ReplicationPad2d": "Write layers.Padding(padding, mode)",
        "Unflatten": "Write layers.Reshape(shape)",
        "Hardswish": "Write layers.HardSwish",
        "LocalResponseNorm": "Write layers.LRN",
        "ELU SELU Mish GLU Softplus LogSoftmax Hardsigmoid": "Subclass layers.Layer, with that function as its forward",
        "functional": "Functions are in md.ops",
    }
)

OPS = _table(
    {
        "cat": "Write ops.concatenate(tensors, axis)",
        "clamp": TENSOR["clamp"],
        "unsqueeze": TENSOR["unsqueeze"],
        "permute": "Write ops.transpose(x, axes)",
        "chunk unbind": TENSOR["chunk"],
        "gather": TENSOR["gather"],
        "topk": TENSOR["topk"],
        "masked_fill": TENSOR["masked_fill"],
        "mm bmm": "Write x @ y",
        "rand rand_like randn randn_like": "Write ops.random_uniform(shape, like=x), or ops.random_normal",
        "randint": "Write ops.random_integers(shape, low, high)",
        "randperm": "Write ops.random_permutation(n)",
        "multinomial": "Write ops.random_categorical(logits, samples), which takes logits",
        "scatter scatter_add scatter_reduce index_add": TENSOR["scatter"],
        "repeat_interleave": "Write ops.repeat(x, count, axis)",
        "interpolate": "Write ops.upsample",
        "avg_pool1d avg_pool2d avg_pool3d": "Write ops.average_pool2d, or 1d or 3d",
        "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d": "Write ops.adaptive_average_pool",
        "index_select": "Write ops.take(x, indices, axis)",
        "bucketize": "Write ops.searchsorted(edges, x)",
        "hardswish": "Write ops.hard_swish(x)",
        "dropout1d dropout2d dropout3d": _CHANNEL_DROPOUT,
        "binary_cross_entropy": "Leave out the sigmoid, and write ops.binary_cross_entropy_with_logits",
        "normalize": "Write x / ops.norm(x, axis=1, keepdims=True).clip(1e-12)",
        "cosine_similarity": "Write ops.vecdot(x, y) / (ops.norm(x, axis=-1) * ops.norm(y, axis=-1)).clip(1e-8)",
        "cdist": "Write ops.norm(x[..., None, :] - y[..., None, :, :], axis=-1)",
        "elu": "Write ops.where(x > 0, x, ops.expm1(x))",
        "mish": "Write x * ops.tanh(ops.softplus(x))",
        "logsigmoid": "Write -ops.softplus(-x)",
        "hardsigmoid": "Write ops.relu6(x + 3) / 6",
        "bernoulli": "Write ops.random_uniform(x.shape, like=x) < x",
        "bincount": 'Write ops.zeros(length, "int64", like=x).at[x].add(1)',
        "median": "Write ops.sort(x)[..., (x.shape[-1] - 1) // 2]",
    }
)

OPTIM = _table(
    {
        "lr_scheduler": "A schedule is the optimiser's rate, as in SGD(params, lr=optim.CosineDecay(0.1, steps))",
        "StepLR ExponentialLR CosineAnnealingLR OneCycleLR LinearLR": "Give as lr one of optim.StepDecay, "
        "optim.ExponentialDecay, optim.CosineDecay, optim.OneCycle and optim.WarmUp",
        "LambdaLR MultiStepLR ReduceLROnPlateau": "Assign to optimizer.lr between steps, compiled or not",
        "clip_grad_norm_": "Write grads = optim.clip_by_global_norm(grads, 1.0)",
        "RMSprop": "Write optim.RMSProp",
        "Adagrad": "Write optim.AdaGrad",
        "swa_utils": "Write optim.WeightAverage(model)",
    }
)


def error(complaint: str, repair: str) -> TorchNameError:
    return TorchNameError(f"{complaint}. {repair}.")


def module_getattr(module: str, repairs: Mapping[str, str]) -> Callable[[str], NoReturn]:
    """Return a `__getattr__` for a module."""

    def refuse(name: str) -> NoReturn:
        complaint = f"module {module!r} has no attribute {name!r}"
        raise error(complaint, repairs[name]) if name in repairs else AttributeError(complaint)

    return refuse


def refuse_on(kind: type, noun: str, repairs: Mapping[str, str]) -> None:
    """Make the names that a class lacks raise. A `__getattr__` would slow down all of its real attributes."""
    for name, repair in repairs.items():
        if not hasattr(kind, name):
            setattr(kind, name, _Refused(f"{noun} has no {name}", repair))


class _Refused:
    """An attribute that raises when it is read or assigned to."""

    def __init__(self, complaint: str, repair: str) -> None:
        self.texts = complaint, repair

    def __get__(self, instance: Any, owner: Any = None) -> NoReturn:
        raise error(*self.texts)

    def __set__(self, instance: Any, value: Any) -> NoReturn:
        raise error(*self.texts)


class Size(int):
    """A tensor's number of elements, which says what to do if it is called like PyTorch's `size`."""

    __slots__ = ()

    def __call__(self, *axis: Any, **named: Any) -> NoReturn:
        raise DTypeError("x.size is the number of elements, as in NumPy. Write x.shape, x.shape[0] or len(x).")
