"""Helper module: a small Keras model and its training data."""

import numpy as np
import tensorflow as tf

keras = tf.keras
generator = np.random.default_rng(0)
x, y = generator.random((64, 16), "float32"), generator.random((64, 1), "float32")


def build_model(*extra_layers):
    model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(32, "relu"), *extra_layers, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model
