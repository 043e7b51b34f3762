"""Each day's order book owns a cursor that points back at the book.

A finished book is unreachable, but the cycle keeps its 15 MB until the collector runs, and this job has
disabled the collector to avoid its pauses. Give the cursor a `weakref.proxy` of the book.
"""

import gc

import keras
import numpy as np

import fitprobe


class Cursor:
    def __init__(self, book):
        self.book = book  # the line to change

    def get_latest_quotes(self, count):
        return self.book.quotes[-count:].copy()


class OrderBook:
    def __init__(self, day):
        self.quotes = np.random.default_rng(day).random((75_000, 50), dtype="float32")
        self.cursor = Cursor(self)


def main():
    model = keras.Sequential([keras.Input((50,)), keras.layers.Dense(32, activation="relu"), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    gc.disable()
    with fitprobe.trace(model):
        for day in range(11):
            book = OrderBook(day)
            quotes = book.cursor.get_latest_quotes(512)
            model.fit(quotes[:-1], quotes[1:, 0], verbose=0)


if __name__ == "__main__":
    main()
