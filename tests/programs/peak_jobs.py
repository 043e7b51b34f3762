"""Jobs with a high peak and no leak. Usage: peak_jobs.py FUNCTION [BATCH_SIZE]; run it under `fitprobe run`."""

import contextlib
import os
import resource
import signal
import sys
import threading
import time

import numpy as np
import psutil

MB = 10**6


def limit_address_space(headroom_bytes):
    limit_bytes = psutil.Process().memory_info().vms + headroom_bytes
    resource.setrlimit(resource.RLIMIT_AS, (limit_bytes, limit_bytes))


def kill_after_growth(growth_bytes):
    """Enforce a limit on resident memory with SIGKILL, as a scheduler does, and print that limit."""
    process = psutil.Process()
    limit_bytes = process.memory_info().rss - process.memory_info().shared + growth_bytes
    print("LIMIT", limit_bytes, flush=True)

    def enforce_limit():
        while (usage := process.memory_info()).rss - usage.shared < limit_bytes:
            time.sleep(0.002)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=enforce_limit, daemon=True).start()


def normalize_in_float64():
    pixels = np.ones(40 * MB, "uint8")
    scaled = np.sqrt(pixels / 255.0 + pixels / 128.0).astype("float16")  # temporaries
    time.sleep(0.3)
    return scaled


def catch_memory_error():
    kept = np.ones(100 * MB, "uint8")
    with contextlib.suppress(MemoryError):
        np.ones(2**50, "uint8")  # caught
    return kept


def raise_chained_error():
    try:
        np.ones(2**49, "uint8")  # chained
    except MemoryError as error:
        raise KeyError("a wrapper's own error") from error


def train_torch_mlp(batch_size, before_training=lambda: None):
    import torch

    layers = [torch.nn.Linear(16, 1024), *(torch.nn.Tanh() for _ in range(6)), torch.nn.Linear(1024, 1)]
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters())
    before_training()
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.ones(batch_size, 64, 16)).sum().backward()  # torch step
        optimizer.step()


def exceed_limit_in_torch(batch_size):
    train_torch_mlp(batch_size, lambda: limit_address_space(1500 * MB))


def get_killed_in_torch(batch_size):
    train_torch_mlp(batch_size, lambda: kill_after_growth(900 * MB))


def train_torch_embedding(batch_size):
    import torch

    model = torch.nn.Sequential(torch.nn.Embedding(200_000, 64), torch.nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.zeros(batch_size, 8, dtype=torch.long)).sum().backward()
        optimizer.step()  # update


def train_jax_mlp(batch_size):
    import jax

    @jax.jit
    def train_step(weights, batch):
        gradients = jax.grad(lambda weights: jax.numpy.sin(jax.numpy.tanh(batch @ weights[0]) @ weights[1]).sum())(
            weights
        )
        return jax.tree.map(lambda weight, gradient: weight - 0.01 * gradient, weights, gradients)

    weights = [jax.numpy.zeros((16, 4096)), jax.numpy.zeros((4096, 16))]
    for _ in range(3):
        weights = train_step(weights, np.ones((batch_size, 64, 16), "float32"))  # jax step
        jax.block_until_ready(weights)


def train_keras_mlp(batch_size, before_training=lambda: None):
    import keras

    layers = [keras.layers.Dense(2048, "tanh", name="widen"), keras.layers.Activation("sigmoid"), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((64, 4)), *layers])
    model.compile("adam", "mse")
    inputs = np.ones((2 * batch_size, 64, 4), "float32")
    before_training()
    model.fit(inputs, inputs[..., :1], batch_size=batch_size, epochs=2, verbose=0)  # keras step


def train_keras_embedding(batch_size):
    import keras

    layers = [keras.layers.Embedding(200_000, 64), keras.layers.Flatten(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,), dtype="int32"), *layers])
    model.compile("adam", "mse")
    model.fit(np.ones((2 * batch_size, 4), "int32"), np.ones(2 * batch_size), batch_size, epochs=2, verbose=0)


def get_killed_in_keras(batch_size):
    train_keras_mlp(batch_size, lambda: kill_after_growth(900 * MB))


if __name__ == "__main__":
    result = globals()[sys.argv[1]](*map(int, sys.argv[2:]))
