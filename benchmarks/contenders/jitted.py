"""JAX at its fastest: the whole fit is one compiled scan. Only the first call compiles."""

import jax
import jax.numpy as jnp

from ..agreement import fit_result
from . import Contender


def loss_of(weights, x, y):
    for matrix, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        x = jax.nn.relu(x @ matrix + bias)
    return 0.5 * jnp.mean((x @ weights[-2] + weights[-1] - y) ** 2)


def sgd(weights, gradients, state, rate):
    return jax.tree.map(lambda w, g: w - rate * g, weights, gradients), state


def adam(weights, gradients, state, rate):
    step, means, squares = state
    step += 1
    means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
    squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, squares, gradients)

    def moved(w, m, v):
        return w - rate * (m / (1 - 0.9**step)) / (jnp.sqrt(v / (1 - 0.999**step)) + 1e-8)

    return jax.tree.map(moved, weights, means, squares), (step, means, squares)


def fit(workload, case, settings):
    kind, _, number = settings.torch_device.partition(":")
    device = jax.devices(kind)[int(number or 0)]
    update = {"sgd": sgd, "adam": adam}[workload.solver]

    def step(carry, batch):
        weights, state = carry
        loss, gradients = jax.value_and_grad(loss_of)(weights, *batch)
        return update(weights, gradients, state, workload.rate), loss

    @jax.jit
    def train(weights, X, y):
        batches = X.reshape(-1, workload.batch, workload.features), y.reshape(-1, workload.batch, 1)
        zeros = jax.tree.map(jnp.zeros_like, weights)
        state = (0.0, zeros, zeros) if update is adam else ()
        (weights, _), losses = jax.lax.scan(
            lambda carry, _: jax.lax.scan(step, carry, batches), (weights, state), length=workload.epochs
        )
        return losses.mean(axis=1), weights

    def call():
        return jax.block_until_ready(train(*jax.device_put((list(case.start.values()), case.X, case.y), device)))

    return Contender(call, lambda outcome: fit_result(*outcome))
