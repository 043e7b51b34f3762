"""Estimates a step's peak, and then trains to measure it. Usage: peak_estimates.py (torch|jax|keras)"""

import json
import random
import sys

import numpy as np

import fitprobe
from fitprobe.collectors.call_peak import measure_call_peak
from fitprobe.collectors.process_memory import ProcessMemory

BATCH_SIZE, INPUT_SHAPE = 400, (64, 16)
batch = np.ones((BATCH_SIZE, *INPUT_SHAPE), "float32")


def prepare_torch():
    import torch

    layers = [torch.nn.Linear(16, 1024), torch.nn.BatchNorm1d(64), torch.nn.Dropout(), torch.nn.Linear(1024, 2)]
    model = torch.nn.Sequential(*layers)

    def read_state():
        gradients = [weight.grad for weight in model.parameters()]
        return [value.tolist() for value in (*model.state_dict().values(), torch.get_rng_state())], gradients

    return model, {"input_shape": INPUT_SHAPE}, read_state, lambda: model(torch.from_numpy(batch)).sum().backward()


def prepare_jax():
    import jax

    def train_step(weights, inputs):
        gradients = jax.grad(lambda weights: jax.numpy.sin(jax.numpy.tanh(inputs @ weights[0]) @ weights[1]).sum())(
            weights
        )
        return jax.tree.map(lambda weight, gradient: weight - gradient, weights, gradients)

    step = jax.jit(train_step, donate_argnums=0)
    weights = [jax.numpy.zeros((16, 2048)), jax.numpy.zeros((2048, 16))]
    options = {"input_shape": INPUT_SHAPE, "state": (weights,)}
    return (
        step,
        options,
        lambda: [weight.tolist() for weight in weights],
        lambda: jax.block_until_ready(step(weights, batch)),
    )


def prepare_keras():
    import keras

    layers = [keras.layers.Dense(1024, "tanh"), keras.layers.Dropout(0.5), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input(INPUT_SHAPE), keras.layers.BatchNormalization(), *layers])
    model.compile("sgd", "mse")

    def read_state():
        return [keras.ops.convert_to_numpy(variable).tolist() for variable in model.variables]

    return model, {}, read_state, lambda: model.train_on_batch(batch, batch[..., :2])


def describe_error(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except ValueError as error:
        return str(error)


if __name__ == "__main__":
    model, options, read_state, train_once = globals()[f"prepare_{sys.argv[1]}"]()
    initial_state = read_state(), random.getstate()
    estimate = fitprobe.estimate_peak_memory(model, BATCH_SIZE, **options)
    results = {
        "estimate": estimate,
        "max_batch_size": fitprobe.find_max_batch_size(model, estimate["bytes"], **options),
        "is_unchanged": (read_state(), random.getstate()) == initial_state,
        "errors": [
            describe_error(fitprobe.estimate_peak_memory, model, 8, **options | {"input_shape": (None, 16)}),
            describe_error(fitprobe.estimate_peak_memory, model, 0, **options),
            describe_error(fitprobe.find_max_batch_size, model, "1 MB", **options),
            describe_error(fitprobe.find_max_batch_size, model, "lots", **options),
        ],
    }
    resident_bytes = ProcessMemory().read()[0]
    print("RESULTS", json.dumps(results | {"measured": resident_bytes + measure_call_peak(train_once)[1]}))
