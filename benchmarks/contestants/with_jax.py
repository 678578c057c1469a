"""JAX: the whole step as one compiled function, with its state donated."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import jax_models, workloads
from benchmarks.contestants import Contestant


def training(forward, weights):
    def loss_of(parameters, statistics, key, images, labels):
        net = jax_models.Pass(parameters | statistics, key)
        scores = jax.nn.log_softmax(forward(net, images).astype(jnp.float32))
        return -jnp.take_along_axis(scores, labels[:, None], 1).mean(), net.statistics

    def train(state, images, labels):
        parameters, statistics, momenta, count = state
        key = jax.random.fold_in(jax.random.key(0), count)
        (loss, statistics), grads = jax.value_and_grad(loss_of, has_aux=True)(
            parameters, statistics, key, images, labels
        )
        momenta = jax.tree.map(
            lambda m, g, w: workloads.MOMENTUM * m + g + workloads.WEIGHT_DECAY * w, momenta, grads, parameters
        )
        parameters = jax.tree.map(lambda w, m: w - workloads.LR * m, parameters, momenta)
        return (parameters, statistics, momenta, count + 1), loss

    statistics = {name: array for name, array in weights.items() if "running_" in name}
    parameters = {name: array for name, array in weights.items() if name not in statistics}
    state = parameters, statistics, jax.tree.map(np.zeros_like, parameters), np.int32(0)
    return jax.jit(train, donate_argnums=0), state


def inference(forward, weights):
    folded = {name: array.astype(jnp.bfloat16) for name, array in jax_models.fold_norms(weights).items()}
    return jax.jit(lambda weights, images, labels: forward(jax_models.Pass(weights), images)), folded


def enter(name, row, device, turn):
    jax.config.update("jax_platforms", device)  # so that a missing GPU is an error
    weights = jax_models.from_state(workloads.model_for(row, "cpu").state_dict())
    function, state = (training if row.training else inference)(jax_models.MODELS[row.model], weights)
    images, labels = workloads.batch_for(row)
    state, images, labels = jax.device_put((state, images.transpose(0, 2, 3, 1), labels.astype(np.int32)))
    lowered, result = function.lower(state, images, labels), None
    turn.take()  # XLA tunes as it compiles
    executable = lowered.compile()

    def step():
        nonlocal state, result
        result = executable(state, images, labels)
        if row.training:
            state, result = result
        return result

    def peak_bytes():
        """XLA's own account. The allocator's peak would include what tuning tried, and cannot be reset."""
        sizes = executable.memory_analysis()
        held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        return held + sizes.temp_size_in_bytes

    step()
    return Contestant(step, lambda: jax.block_until_ready(result), peak_bytes, {"versions": f"JAX {jax.__version__}"})
