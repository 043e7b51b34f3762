"""Traces a known number of Keras and TensorFlow steps. Usage: step_counting.py SCENARIO"""

import contextlib
import sys
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import fitprobe
from fitprobe.recording.sampling_policy import SamplingPolicy

model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
double = tf.function(lambda value: 2 * value)


def fail_at_batch_700(batch, logs):
    assert batch < 700


def run_batches_and_function_calls():
    x = np.ones((1500, 4))
    original_call = type(double).__call__
    with fitprobe.trace(model):
        model.fit(x, x[:, 0], batch_size=1, epochs=3, validation_data=(x[:50], x[:50, 0]), verbose=0)
        model.predict(x, batch_size=10, verbose=0)
        failing_callback = keras.callbacks.LambdaCallback(on_train_batch_begin=fail_at_batch_700)
        with contextlib.suppress(AssertionError):
            model.fit(x, x[:, 0], batch_size=1, callbacks=[failing_callback], verbose=0)
        for _ in range(7):
            double(tf.ones(2))
    assert type(double).__call__ is original_call


def run_short_fits():
    # Simulates a long job, whose calls no longer get a sample each.
    with mock.patch.object(SamplingPolicy, "is_sampling_calls", lambda *_: False), fitprobe.trace(model):
        for _ in range(12):
            model.fit(np.ones((2, 4)), np.ones(2), verbose=0)


def run_short_steps():
    x = tf.ones((2, 4))
    with fitprobe.trace(model):
        for _ in range(2000):
            model.train_on_batch(x, x[:, 0])
            double(model(x))
        tf.data.Dataset.range(3).map(double)  # called during graph construction, so not a step


globals()[sys.argv[1]]()
