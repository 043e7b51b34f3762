"""No leak: an ordinary fit with validation, which keeps one copy of its best weights.

Memory rises in the first epoch, while Keras builds its graphs, and then stays constant.
"""

import keras
import numpy as np

import fitprobe


def main():
    x = np.random.default_rng(0).random((2000, 40), dtype="float32")
    y = (x[:, 0] + x[:, 1] > 1).astype("float32")
    model = keras.Sequential(
        [keras.Input((40,)), keras.layers.Dense(64, activation="relu"), keras.layers.Dense(1, activation="sigmoid")]
    )
    model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
    early_stopping = keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True)
    with fitprobe.trace(model):
        model.fit(x, y, validation_split=0.2, epochs=12, verbose=0, callbacks=[early_stopping])


if __name__ == "__main__":
    main()
