"""A search over activations keeps a leaderboard whose entries include the trained model.

Each entry holds 20 MB of weights and optimizer state, which `clear_session()` cannot free.
Keep the name and the loss, and save the best model to disk.
"""

import keras
import numpy as np

import fitprobe


def build_model(activation):
    model = keras.Sequential(
        [keras.Input((1100,)), keras.layers.Dense(1500, activation=activation), keras.layers.Dense(1)]
    )
    model.compile("adam", "mse")
    return model


def main():
    x = np.random.default_rng(0).random((64, 1100), dtype="float32")
    leaderboard = []
    with fitprobe.trace():
        for activation in ("relu", "elu", "selu", "gelu", "tanh", "sigmoid", "softplus"):
            keras.backend.clear_session()
            model = build_model(activation)
            loss = model.fit(x, x[:, 0], epochs=2, verbose=0).history["loss"][-1]
            leaderboard.append({"name": activation, "loss": loss, "model": model})  # the line to change
    print("best:", min(leaderboard, key=lambda entry: entry["loss"])["name"])


if __name__ == "__main__":
    main()
