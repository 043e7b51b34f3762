"""A callback passes each batch's status page to a C library, which returns a copy that the caller must free.

Python sees only an integer, the copy's address, so no Python object owns the 1.5 MB lost with each batch.
Pass the address to `free` when done with it. Needs Linux or macOS.
"""

import ctypes

import keras
import numpy as np

import fitprobe

libc = ctypes.CDLL(None)
libc.strdup.argtypes = [ctypes.c_char_p]
libc.strdup.restype = ctypes.c_void_p


class StatusPage(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        page = f"loss {logs['loss']:.4f}".encode().ljust(1_500_000)
        address = libc.strdup(page)  # the line to change
        self.headline = ctypes.string_at(address, 11)


def main():
    x = np.random.default_rng(0).random((320, 32), dtype="float32")
    model = keras.Sequential([keras.Input((32,)), keras.layers.Dense(32, activation="relu"), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    with fitprobe.trace(model):
        model.fit(x, x[:, 0], epochs=10, verbose=0, callbacks=[StatusPage()])


if __name__ == "__main__":
    main()
