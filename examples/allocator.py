"""Each round reads a longer mail archive, and keeps only its newest message.

The others are freed, but the kept one has a higher heap address, so glibc's malloc does not return their
space to the system. Call `malloc_trim(0)` after each round, or read one message at a time.
"""

import keras
import numpy as np

import fitprobe


def read_archive(count, newest):
    messages = [bytes([number % 251]) * 50_000 for number in range(count)]
    newest.append(messages[-1])  # the line to change
    return np.array([list(message[:64]) for message in messages[:256]], "float32") / 255


def main():
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(32, activation="relu"), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    newest = []
    with fitprobe.trace(model):
        for year in range(1, 11):
            x = read_archive(300 * year, newest)
            model.fit(x, x[:, 0], verbose=0)


if __name__ == "__main__":
    main()
