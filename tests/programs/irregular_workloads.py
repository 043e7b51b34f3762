"""Prints the reports of workloads whose step is not an epoch, or whose growth is not uniform."""

import json

import keras
import numpy as np
import tensorflow as tf

import fitprobe

x, y = np.ones((4, 8), "float32"), np.ones((4, 1), "float32")
model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(x, y, verbose=0)
model.predict(x, verbose=0)


def run_gradient_step():
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model(x) ** 2)
    tape.gradient(loss, model.trainable_variables)


def run_episode():
    run_gradient_step()
    run_gradient_step()
    fitprobe.mark("episode")


def run_loop(run_step, step_count):
    frames = []
    for _ in range(step_count):
        run_step()
        frames.append(np.ones(60_000_000 // step_count, "uint8"))


def build_callbacks(get_leak_bytes):
    retained = []

    def on_epoch_end(epoch, logs):
        if size_bytes := get_leak_bytes(epoch):
            retained.append(np.ones(size_bytes, "uint8"))

    return [keras.callbacks.LambdaCallback(on_epoch_end=on_epoch_end)]


def fit_with_leak(epochs, get_leak_bytes):
    batches = tf.data.Dataset.from_tensors((x, y)).repeat()
    model.fit(batches, steps_per_epoch=1, epochs=epochs, verbose=0, callbacks=build_callbacks(get_leak_bytes))


class ValidationLeak(keras.callbacks.Callback):
    retained = []  # noqa: RUF012 (the class attribute is the leak)

    def on_test_end(self, logs=None):
        self.retained.append(np.ones(10_000_000, "uint8"))


workloads = {
    "predict": lambda: run_loop(lambda: model.predict(x, verbose=0), 100),
    "fit": lambda: run_loop(lambda: model.fit(x, y, verbose=0), 100),
    "gradient step": lambda: run_loop(run_gradient_step, 600),
    "episode": lambda: run_loop(run_episode, 200),
    "late": lambda: fit_with_leak(40, lambda epoch: 6_000_000 * (epoch >= 30)),
    "periodic": lambda: fit_with_leak(60, lambda epoch: 10_000_000 * (epoch % 10 == 9)),
    "slow": lambda: fit_with_leak(500, lambda epoch: 100_000),
    "validation": lambda: model.fit(x, y, validation_data=(x, y), epochs=6, verbose=0, callbacks=[ValidationLeak()]),
    "bounded": lambda: fit_with_leak(40, lambda epoch: 6_000_000 * (epoch < 10)),
}
reports = {}
for name, run_workload in workloads.items():
    with fitprobe.trace(model, print_report=False) as session:
        run_workload()
    reports[name] = session.report
print("RESULTS", json.dumps(reports))
