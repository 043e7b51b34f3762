"""A training loop is meant to record its loss, but records the squared error of every output.

Nothing reduces the tensor before it is kept, so each step adds 2 MB. Keep `float(loss)`.
"""

import keras
import numpy as np
import tensorflow as tf

import fitprobe


def main():
    model = keras.Sequential([keras.Input((32,)), keras.layers.Dense(32, activation="relu"), keras.layers.Dense(2048)])
    optimizer = keras.optimizers.SGD(0.1)
    poses, meshes = tf.random.uniform((256, 32)), tf.random.uniform((256, 2048))
    losses = []
    with fitprobe.trace(model):
        for _ in range(70):
            with tf.GradientTape() as tape:
                errors = tf.square(model(poses, training=True) - meshes)
                loss = tf.reduce_mean(errors)
            optimizer.apply_gradients(
                zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights, strict=True)
            )
            losses.append(errors)  # the line to change
            fitprobe.mark("step")
    print("final loss:", np.mean(losses[-1]))


if __name__ == "__main__":
    main()
