"""A callback keeps every epoch's reconstructions in order to pick the worst ones later.

Each is a full array of 16 MB. The error of each row is all that the choice needs.
"""

import keras
import numpy as np

import fitprobe


class WorstCases(keras.callbacks.Callback):
    def __init__(self, spectra):
        super().__init__()
        self.spectra = spectra
        self.errors = []

    def on_epoch_end(self, epoch, logs=None):
        error = np.abs(self.model.predict_on_batch(self.spectra) - self.spectra)
        self.errors.append(error)  # the line to change


def main():
    spectra = np.random.default_rng(0).random((4000, 1000), dtype="float32")
    model = keras.Sequential([keras.Input((1000,)), keras.layers.Dense(16), keras.layers.Dense(1000)])
    model.compile("adam", "mse")
    worst = WorstCases(spectra)
    with fitprobe.trace(model):
        model.fit(spectra[:512], spectra[:512], epochs=10, verbose=0, callbacks=[worst])
    print("hardest spectrum:", worst.errors[-1].sum(axis=1).argmax())


if __name__ == "__main__":
    main()
