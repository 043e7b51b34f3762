"""A robustness check passes a Python float to a `tf.function`, and a different one after every epoch.

Each new value builds a new graph, with its own copy of the test images. Pass `tf.constant(noise)`.
"""

import keras
import numpy as np
import tensorflow as tf

import fitprobe


def main():
    images = np.random.default_rng(0).random((600, 784), dtype="float32")
    model = keras.Sequential([keras.Input((784,)), keras.layers.Dense(32, activation="relu"), keras.layers.Dense(1)])
    model.compile("adam", "mse")

    @tf.function
    def compute_spread(noise):
        return tf.math.reduce_std(model(tf.random.normal(images.shape, stddev=noise) + images))

    def log_spread(epoch, logs):
        noise = 0.05 * (epoch + 1)
        logs["spread"] = float(compute_spread(noise))  # the line to change

    with fitprobe.trace(model):
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=log_spread)]
        targets = images[:, 0]
        model.fit(images, targets, epochs=12, verbose=0, callbacks=callbacks)


if __name__ == "__main__":
    main()
