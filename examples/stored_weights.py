"""Gradual pruning saves the weights before every step, so that a bad step can be reverted.

`get_weights()` returns a full copy, 14 MB here, and only the latest is ever restored. Keep that one.
"""

import keras
import numpy as np

import fitprobe


def prune_layer(layer, threshold):
    kernel, bias = layer.get_weights()
    layer.set_weights([np.where(np.abs(kernel) < threshold, 0, kernel), bias])


def main():
    x = np.random.default_rng(0).random((128, 1750), dtype="float32")
    model = keras.Sequential([keras.Input((1750,)), keras.layers.Dense(2000, activation="relu"), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1e-4), "mse")
    checkpoints = []
    with fitprobe.trace(model):
        for threshold in np.linspace(0.002, 0.02, 10):
            checkpoints.append(model.get_weights())  # the line to change
            prune_layer(model.layers[0], threshold)
            history = model.fit(x, x[:, 0], verbose=0)
            if history.history["loss"][-1] > 1:
                model.set_weights(checkpoints[-1])


if __name__ == "__main__":
    main()
