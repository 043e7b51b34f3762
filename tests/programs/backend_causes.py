"""Runs each named case in its own traced block and prints the reports. Usage: backend_causes.py CASE...

KERAS_BACKEND selects the framework. A comment with the name of a case marks the line that its finding should report.
"""

import gc
import json
import os
import sys
import warnings

import numpy as np

import fitprobe

BACKEND = os.environ.get("KERAS_BACKEND", "tensorflow")

if os.environ.get("TF_USE_LEGACY_KERAS"):
    from tensorflow import keras
else:
    import keras

if BACKEND == "tensorflow":
    import tensorflow as tf

    make_tensor, make_alias = tf.constant, lambda tensor: tf.reshape(tensor, [-1])
elif BACKEND == "jax":
    import jax

    make_tensor, make_alias = lambda array: jax.numpy.array(array).block_until_ready(), jax.device_put
else:
    import torch

    make_tensor, make_alias = torch.tensor, lambda tensor: tensor.view(-1)

x = np.random.default_rng(0).random((64, 1000), dtype="float32")


def build_model(width=8, optimizer="sgd"):
    model = keras.Sequential([keras.Input((1000,)), keras.layers.Dense(width), keras.layers.Dense(1)])
    model.compile(optimizer, "mse")
    return model


def build_callbacks(on_epoch_end):
    return [keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: on_epoch_end(epoch))]


# All backends


def fit_without_leak():
    model = build_model(64, "adam")
    early_stopping = keras.callbacks.EarlyStopping(patience=20, restore_best_weights=True)
    model.fit(x, x[:, 0], batch_size=10, validation_split=0.25, epochs=8, verbose=0, callbacks=[early_stopping])
    model.predict(x, verbose=0)
    model.evaluate(x, x[:, 0], verbose=0)


def retain_weights():
    model, saved = build_model(2000), []

    def store_weights(epoch):
        saved.append(model.get_weights())  # retain_weights

    model.fit(x, x[:, 0], epochs=7, verbose=0, callbacks=build_callbacks(store_weights))


def retain_tensors():
    model, outputs, inputs = build_model(), [], np.ones((2000, 1000), "float32")

    def store_output(epoch):
        output = make_tensor(inputs + epoch)
        outputs.append((output, make_alias(output)))  # retain_tensors

    model.fit(x, x[:, 0], epochs=7, verbose=0, callbacks=build_callbacks(store_output))


def retain_models():
    models = []
    for _ in range(5):
        model = build_model(1500, "adam")
        model.fit(x, x[:, 0], verbose=0)
        models.append(model)  # retain_models


# TensorFlow


def trigger_retracing():
    model, table = build_model(), np.ones((500, 1000), "float32")

    @tf.function
    def compute_spread(batch, noise):
        return tf.reduce_sum(model(batch)) + tf.reduce_sum(tf.random.normal(table.shape, stddev=noise) + table)

    def evaluate_spread(epoch):
        compute_spread(tf.constant(x), 0.1 * (epoch + 1))  # trigger_retracing

    model.fit(x, x[:, 0], epochs=8, verbose=0, callbacks=build_callbacks(evaluate_spread))


def retain_string_tensors():
    vectorizer = keras.layers.TextVectorization(vocabulary=["memory"], output_mode="count")
    model, texts = keras.Sequential([keras.Input((1,), dtype="string"), vectorizer, keras.layers.Dense(1)]), []
    model.compile("sgd", "mse")

    def store_texts(epoch):
        texts.append(tf.constant([b"x" * 8000] * 1000))  # retain_string_tensors

    model.fit(tf.constant([["memory"]]), x[0, :1], epochs=6, verbose=0, callbacks=build_callbacks(store_texts))


def copy_inputs():
    data = np.ones((16_000, 1000), "float32")
    build_model().fit(data, data[:, 0], batch_size=4000, epochs=3, verbose=0)  # copy_inputs


def cache_infinite_dataset():
    rows = tf.data.Dataset.counter().map(lambda seed: (tf.random.stateless_normal((50, 1000), [seed, 0]), x[:50, 0]))
    rows = rows.cache()  # cache_infinite_dataset
    build_model().fit(rows, steps_per_epoch=60, epochs=8, shuffle=False, verbose=0)


# JAX


def compute_unrolled_sum(values):
    for index in range(12):
        values = jax.numpy.sin(values @ values.T @ values).cumsum(axis=index % 2)
    return values.sum()


def compile_new_shapes():
    @jax.jit
    def compute_score(scale, batch):
        return scale * compute_unrolled_sum(batch)

    for length in range(2, 32):
        compute_score(2.0, x[:length, :8])  # compile_new_shapes
        fitprobe.mark("round")


def compile_new_static_values():
    def sum_rows(batch, row_count):
        return compute_unrolled_sum(batch[:row_count])

    sum_rows = jax.jit(sum_rows, static_argnames="row_count")
    for row_count in range(2, 32):
        sum_rows(x[:, :8], row_count)  # compile_new_static_values
        fitprobe.mark("round")


# PyTorch


def generate_losses(model):
    data = torch.ones(20_000, 1000)
    for start in range(0, 16_000, 1000):
        yield torch.tanh(model(data[start : start + 1000]) * model.layers[0](data[start : start + 1000])).mean()


def retain_losses():
    losses = []
    for loss in generate_losses(build_model(500)):
        losses.append(loss)  # retain_losses
        fitprobe.mark("step")


def sum_losses():
    total = 0
    for loss in generate_losses(build_model(500)):
        total = total + loss  # sum_losses
        fitprobe.mark("step")


def run_custom_loop():
    model = build_model(500)
    for loss in generate_losses(model):
        model.zero_grad()
        loss.backward()


def run_compiled_loop():
    layer = torch.nn.Linear(4, 4)
    run_step = torch.compile(lambda batch: layer(batch).sum().backward(), backend="eager")
    with warnings.catch_warnings(record=True) as caught_warnings:
        for _ in range(5):
            run_step(torch.ones(2, 4))
    assert not caught_warnings, caught_warnings[0]


def trace_case(name):
    with fitprobe.trace(path=f"{name}.bin", print_report=False) as session:
        globals()[name]()
    report = session.report
    gc.collect()
    return report


print("RESULTS", json.dumps({name: trace_case(name) for name in sys.argv[1:]}))
