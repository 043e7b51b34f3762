"""Trains a JAX model. With the argument `leak`, it retains the activations of each step."""

import sys

import jax
import jax.numpy as jnp

import fitprobe


def compute_loss(weights, inputs):
    activations = jnp.tanh(inputs @ weights)
    return jnp.square(activations - 0.5).mean(), activations


@jax.jit
def train_step(weights, inputs):
    gradients, activations = jax.grad(compute_loss, has_aux=True)(weights, inputs)
    return weights - 0.01 * gradients, activations


weights, inputs = jnp.zeros((64, 1000)), jnp.ones((2000, 64))
history = []
with fitprobe.trace():
    for _ in range(16 if sys.argv[1] == "leak" else 100):  # free pages level off after about 20 steps
        weights, activations = jax.block_until_ready(train_step(weights, inputs))
        history.append(activations if sys.argv[1] == "leak" else float(activations.mean()))  # the line to change
        fitprobe.mark("round")
