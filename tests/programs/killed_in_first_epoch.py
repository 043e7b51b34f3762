"""Leaks a tensor of 64 MB per batch, and sends itself SIGKILL in the ninth batch."""

import os
import signal

import keras
import numpy as np
import tensorflow as tf

import fitprobe

activations = []


class ActivationRecorder(keras.layers.Layer):
    def call(self, x):
        if tf.executing_eagerly():
            activations.append(tf.tile(x, [500, 1]))  # the line to change
        if len(activations) == 9:
            os.kill(os.getpid(), signal.SIGKILL)
        return x


model = keras.Sequential([keras.Input((1000,)), ActivationRecorder(), keras.layers.Dense(1)])
model.compile("sgd", "mse", run_eagerly=True)
with fitprobe.trace(model):
    model.fit(np.ones((3200, 1000), "float32"), np.ones(3200), batch_size=32, verbose=0)
