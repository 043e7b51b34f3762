"""A table of 160 MB is turned into a `tf.data` pipeline, and is then in memory twice.

`from_tensor_slices` copies the arrays into tensors. The copy does not grow, but it halves the data that fits.
A `keras.utils.Sequence` that slices the arrays needs no copy.
"""

import keras
import numpy as np
import tensorflow as tf

import fitprobe


def main():
    readings = np.random.default_rng(0).random((20_000, 2000), dtype="float32")
    faults = (readings[:, 0] > 0.9).astype("float32")
    model = keras.Sequential([keras.Input((2000,)), keras.layers.Dense(1, activation="sigmoid")])
    model.compile("adam", "binary_crossentropy")
    with fitprobe.trace(model):
        rows = tf.data.Dataset.from_tensor_slices((readings, faults))  # the line to change
        model.fit(rows.batch(250), epochs=6, shuffle=False, verbose=0)


if __name__ == "__main__":
    main()
