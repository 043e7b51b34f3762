"""A loader caches every video that it has decoded, and runs in two worker processes.

Each worker fills a cache of its own, so the job grows by 160 MB while the training process stays flat.
No video is read twice in an epoch, and the workers end with it: drop the cache. Needs Keras 3.
"""

import time

import keras
import numpy as np

import fitprobe


class Clips(keras.utils.PyDataset):
    def __init__(self):
        super().__init__(workers=2, use_multiprocessing=True, max_queue_size=2)
        self.decoded = {}

    def __len__(self):
        return 80

    def __getitem__(self, index):
        if index not in self.decoded:
            self.decoded[index] = decode_video(index)  # the line to change
        frames = self.decoded[index][::30].copy()
        return frames, frames.mean(axis=1)


def decode_video(index):
    time.sleep(0.08)  # simulates the codec
    return np.random.default_rng(index).random((500, 1000), dtype="float32")


def main():
    model = keras.Sequential([keras.Input((1000,)), keras.layers.Dense(32, activation="relu"), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    with fitprobe.trace(model):
        model.fit(Clips(), verbose=0)


if __name__ == "__main__":
    main()
