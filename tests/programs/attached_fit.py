"""Fits a seeded model until standard input closes, then again for as many epochs; prints both digests."""

import hashlib
import json
import select
import sys

import keras
import numpy as np

retained = []


class Monitor(keras.callbacks.Callback):
    def __init__(self, should_stop):
        super().__init__()
        self.should_stop = should_stop

    def on_epoch_end(self, epoch, logs=None):
        retained.append(np.ones(400_000 if len(retained) < 3000 else 0, "uint8"))  # the line to change
        if epoch == 2:
            print("READY", flush=True)
        self.model.stop_training = self.should_stop()


def fit_model(epoch_count, should_stop, callbacks=()):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [keras.Input((8,)), keras.layers.Dense(16), keras.layers.Dropout(0.2), keras.layers.Dense(1)]
    )
    model.compile("adam", "mse")
    inputs = np.random.rand(128, 8)
    history = model.fit(
        inputs, inputs[:, :1], epochs=epoch_count, verbose=0, callbacks=[Monitor(should_stop), *callbacks]
    )
    return len(history.epoch), hashlib.sha256(b"".join(map(bytes, model.get_weights()))).hexdigest()


if sys.argv[1:] == ["callback"]:
    import fitprobe

    fit_model(80, lambda: False, [fitprobe.KerasCallback()])
else:
    epoch_count, digest = fit_model(10**6, lambda: bool(select.select([sys.stdin], [], [], 0.01)[0]))
    print("RESULTS", json.dumps([digest, fit_model(epoch_count, lambda: False)[1]]))
