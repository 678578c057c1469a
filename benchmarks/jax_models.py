"""JAX twins of the benchmarked models: functions of channels-last images and of weights under minidl's names."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

EPS, MOMENTUM = 1e-5, 0.1


def from_state(state):
    """Filters as (height, width, in, out), and dense weights as (in, out)."""
    return {name: a.transpose(2, 3, 1, 0) if a.ndim == 4 else a.T for name, a in state.items()}


def fold_norms(weights):
    """Scale each filter by the batch norm after it, of which only a bias is then left."""
    folded = dict(weights)
    for conv, following in itertools.pairwise(weights):
        if weights[conv].ndim == 4:
            norm = following.removesuffix(".weight")
            scale = folded.pop(following) / np.sqrt(folded.pop(f"{norm}.running_var") + EPS)
            folded[conv] = weights[conv] * scale
            folded[f"{norm}.bias"] = weights[f"{norm}.bias"] - folded.pop(f"{norm}.running_mean") * scale
    return folded


def max_pool(x, size, padding):
    edges = ((0, 0), (padding, padding), (padding, padding), (0, 0))
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, size, size, 1), (1, 2, 2, 1), edges)


class Pass:
    """One forward pass, in the images' dtype. It collects the new running statistics."""

    def __init__(self, weights, key=None):
        self.weights, self.key, self.statistics = weights, key, {}

    def has(self, layer):
        return f"{layer}.weight" in self.weights

    def dense(self, x, name):
        return x @ self.weights[f"{name}.weight"].astype(x.dtype) + self.weights[f"{name}.bias"].astype(x.dtype)

    def normed(self, x, conv, norm, stride=1):
        w = self.weights[f"{conv}.weight"].astype(x.dtype)
        options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": x.shape[3] // w.shape[2]}
        x = jax.lax.conv_general_dilated(x, w, (stride, stride), [(len(w) // 2,) * 2] * 2, **options)
        if not self.has(norm):
            return x + self.weights[f"{norm}.bias"]
        wide = x.astype(jnp.float32)
        mean = wide.mean((0, 1, 2))
        var = jnp.maximum(jnp.square(wide).mean((0, 1, 2)) - jnp.square(mean), 0)  # in one pass, as Flax has it
        for name, value in ((f"{norm}.running_mean", mean), (f"{norm}.running_var", var)):
            self.statistics[name] = (1 - MOMENTUM) * self.weights[name] + MOMENTUM * value
        scale = jax.lax.rsqrt(var + EPS) * self.weights[f"{norm}.weight"]
        return ((x - mean) * scale + self.weights[f"{norm}.bias"]).astype(x.dtype)


def resnet(net, x):
    small_images, depth = len(net.weights["conv1.weight"]) == 3, 3 if net.has("layer1.0.conv3") else 2
    x = jax.nn.relu(net.normed(x, "conv1", "bn1", 1 if small_images else 2))
    x = x if small_images else max_pool(x, 3, padding=1)
    for stage, number in itertools.product(range(1, 5), range(6)):
        block, stride, y = f"layer{stage}.{number}", 2 if stage > 1 and not number else 1, x
        if net.has(f"{block}.conv1"):
            for n in range(1, depth + 1):
                y = net.normed(y, f"{block}.conv{n}", f"{block}.bn{n}", stride if n == depth - 1 else 1)
                y = jax.nn.relu(y) if n < depth else y
            if net.has(f"{block}.downsample.0"):
                x = net.normed(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
            x = jax.nn.relu(x + y)
    return net.dense(x.mean((1, 2)), "fc")


def mobilenet_v2(net, x):
    def activated(x, name, stride=1):
        return jax.nn.relu6(net.normed(x, f"{name}.0", f"{name}.1", stride))

    x = activated(x, "features.0", 2)
    for number in range(1, 18):
        block, depthwise = f"features.{number}.conv", int(number > 1)
        y = activated(x, f"{block}.0") if depthwise else x
        y = activated(y, f"{block}.{depthwise}", 2 if number in (2, 4, 7, 14) else 1)
        y = net.normed(y, f"{block}.{depthwise + 1}", f"{block}.{depthwise + 2}")
        x = x + y if x.shape == y.shape else y
    x = activated(x, "features.18").mean((1, 2))
    if net.key is not None:
        x = jnp.where(jax.random.bernoulli(net.key, 0.8, x.shape), x / 0.8, 0)
    return net.dense(x, "classifier.1")


def small_cnn(net, x):
    for conv in (0, 4):
        x = max_pool(jax.nn.relu(net.normed(x, conv, conv + 1)), 2, padding=0)
    return net.dense(x.transpose(0, 3, 1, 2).reshape(len(x), -1), 9)


def custom(net, x):
    def unit(x, name, stride=1):
        return jax.nn.silu(net.normed(x, f"{name}.conv", f"{name}.norm", stride))

    for block in (1, 3, 5):
        x = unit(x, block - 1, 2)
        y = unit(x, f"{block}.branch")
        gate = jax.nn.sigmoid(net.dense(jax.nn.silu(net.dense(y.mean((1, 2)), f"{block}.squeeze")), f"{block}.excite"))
        x = unit(jnp.concatenate([x, y * gate[:, None, None]], 3), f"{block}.merge")
    return net.dense(x.mean((1, 2)), 7)


MODELS = dict.fromkeys(("resnet18", "resnet18_32px", "resnet50"), resnet)
MODELS |= {"mobilenet_v2": mobilenet_v2, "small_cnn": small_cnn, "custom": custom}
